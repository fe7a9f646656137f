"""Copies a graph node by node, and replaces some nodes on the way."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jaxshape import compat
from jaxshape.ir.builder import Builder
from jaxshape.ir.graph import Check, Edit, Graph, Node, ancestors, result_p
from jaxshape.ir.origin import Origin
from jaxshape.ir.properties import BODIES
from jaxshape.rewrite.context import Context
from jaxshape.rewrite.values import Checked, GraphTrace

_NEAR = 32  # operations, so that a long chain is not followed from each of its links


@dataclass(frozen=True)
class Change:
    """What replacing one node would do to the graph."""

    replaced: Node
    results: Sequence[Node | None]
    added: Sequence[Node]
    removed: Sequence[Node]


class Editor:
    """Builds a changed copy of a graph. Go through `graph.nodes` in order, `copy` or `replace` each, and `finish`.

    An old node belongs to `graph`, and a new one to the graph being built. Where nothing has changed, they are one.
    """

    def __init__(self, graph: Graph, context: Context) -> None:
        self.graph, self.context = graph, context
        self.builder = Builder()
        self.uses: dict[Node, int] = {node: graph.uses[node] for node in graph.inputs}  # of each live new node
        self.has_shown_readers = False  # since the last `focus`. All else that a rule can see of a node is fixed
        self._new: dict[Node, Any] = {node: node for node in graph.inputs}
        self._old: dict[Node, Node] = dict(self._new)
        self._checks: dict[Node, Check] = {}
        self._trace = GraphTrace(self)

    def new(self, old: Node) -> Node:
        return self._new[old]

    def value(self, old: Node) -> Any:
        """What an old node has become, as an array to compute with inside `tracing`."""
        return self._trace.view(self._new[old])

    def view(self, new: Node) -> Any:
        return self._trace.view(new)

    def focus(self, new: Node) -> Any:
        """The view of a node. Nodes that are traced after this call get its source line."""
        self._trace.origin, self.has_shown_readers = new.origin, False
        return self._trace.view(new)

    def users(self, new: Node) -> Sequence[Node]:
        self.has_shown_readers = True
        return self.graph.users[self._old[new]] if new in self._old else ()

    def users_within(self, new: Node, primitives: Container[Any]) -> list[Node]:
        found = [user for user in self.users(new) if user.primitive in primitives]
        for node in itertools.islice(found, _NEAR):
            found += [user for user in self.graph.users[node] if user.primitive in primitives and user not in found]
        return found

    def use_count(self, new: Node) -> int:
        self.has_shown_readers = True
        return self.uses.get(new, 0)

    def copy(self, old: Node) -> Node:
        if old.primitive is result_p and type(results := self._new[old.inputs[0]]) is list:
            new = results[old.index]
        else:
            new = self.builder.add(old, [self._new[operand] for operand in old.inputs])
        self._stand_for(old, new)
        return new

    def _stand_for(self, old: Node, new: Node) -> None:
        self._new[old] = new
        if old.has_results or new not in self._old:  # of merged operations, each has its own results in use
            self._old[new] = old
        self.uses[new] = self.uses.get(new, 0) + self.graph.uses[old]

    @contextlib.contextmanager
    def tracing(self, origin: Origin) -> Iterator[None]:
        """A context in which `jax.numpy` and `lax` add nodes to the new graph, with the source line of `origin`."""
        self._trace.origin = origin
        with compat.set_current_trace(self._trace), origin.context.manager:
            yield

    def nodes_of(self, like: Node, replacement: Any) -> list[Node | None]:
        """The nodes of a replacement, which must have the types of `like`. Call it inside `tracing`."""
        replacement = replacement.value if isinstance(replacement, Checked) else replacement
        is_sequence = isinstance(replacement, list | tuple)
        values = list(replacement) if is_sequence else [replacement]
        if len(values) != len(like.avals) or (is_sequence and not like.has_results):
            raise TypeError(f"{like} was replaced by {len(values)} value(s) in a {type(replacement).__name__}")
        return [None if x is None else self.typed(x, aval) for x, aval in zip(values, like.avals, strict=True)]

    def typed(self, value: Any, aval: Any) -> Node:
        """The node of one value, which must have this shape and dtype. Call it inside `tracing`."""
        node = self._trace.node_of(value)
        if node.aval == aval or not compat.is_array(aval):
            return node
        if node.dtype != aval.dtype or node.shape != aval.shape:
            raise TypeError(f"{aval.str_short()} was replaced by {node.aval.str_short()}")
        return self._trace.node_of(compat.retyped(self._trace.view(node), aval))

    def replace(self, old: Node, replacement: Any) -> None:
        """Replaces `old` by a value, or by a list of them if it has several results. Call it inside `tracing`."""
        results = self.nodes_of(old, replacement)
        if isinstance(replacement, Checked):
            self.mark(ancestors(filter(None, results), lambda node: node in self.uses), replacement.check)
        self.assign(old, results)

    def mark(self, nodes: Iterable[Node], check: Check) -> None:
        """Notes that these new nodes come from a checked rewrite."""
        self._checks.update(dict.fromkeys(nodes, check))

    def assign(self, old: Node, results: Sequence[Any]) -> None:
        if old.has_results:
            if any(results[user.index] is None for user in self.graph.users[old]):
                raise TypeError(f"a result of {old} that is used was replaced by None")
            self._new[old] = list(results)
        else:
            self._stand_for(old, results[0])

    def weigh(self, new: Node, results: Sequence[Node | None]) -> Change:
        """The nodes that would come and go if `results` stood for `new`, which is the last node copied."""
        roots = [node for node in results if node is not None]
        added = ancestors(roots, lambda node: node in self.uses)
        lost = Counter({new: self.uses[new]})
        lost.subtract([*roots, *(operand for node in added for operand in node.inputs)])
        removed, pending = [], [new] if lost[new] == self.uses[new] else []
        while pending:
            removed.append(node := pending.pop())
            for operand in node.inputs:
                lost[operand] += 1
                if lost[operand] == self.uses.get(operand) and not operand.effects:
                    pending.append(operand)
        return Change(new, results, added, removed)

    def commit(self, old: Node, change: Change) -> None:
        self.uses[change.replaced] -= self.graph.uses[old]
        for node in change.added:
            self.uses[node] = 0
        for nodes, step in ((change.added, 1), (change.removed, -1)):
            for operand in (operand for node in nodes for operand in node.inputs):
                self.uses[operand] = self.uses.get(operand, 0) + step
        for node in change.removed:
            if not self.uses.get(node):
                self.uses.pop(node, None)
        if change.replaced.effects and change.replaced in change.removed:
            self.builder.drop(change.replaced)
        self.assign(old, change.results)

    def change_bodies(self, old: Node, change: Callable[[Any], Any]) -> bool:
        """Applies `change` to each body of the loop, branch or call that was copied last.

        Returns whether any differs.
        """
        new = self._new[old]
        changed = lambda held: tuple(map(change, held)) if isinstance(held, tuple) else change(held)
        with compat.inside(new.primitive, new.params):
            bodies = {name: changed(new.params[name]) for name in BODIES[new.primitive.name]}
        if all(body == new.params[name] for name, body in bodies.items()):
            return False
        node = self.builder.with_params(new, {**new.params, **bodies})
        self.commit(old, self.weigh(new, self.builder.results(node)))
        return True

    def replaced(self, chosen: Container[Node], replacement: Callable[[Node, Any], Any]) -> Graph:
        """The graph in which each chosen node is replaced by `replacement(node, view of its copy)`."""
        for old in self.graph.nodes:
            new = self.copy(old)
            if old in chosen:
                with self.tracing(old.origin):
                    self.replace(old, replacement(old, self.view(new)))
        return self.finish()

    def spliced(self, sketches: Mapping[Node, Node], checks: Mapping[Node, Check] | None = None) -> Graph:
        """The graph with some nodes replaced by others, which were built elsewhere on top of their ancestors.

        `checks` has those of the replaced nodes that need one.
        """
        made: dict[Node, Node] = {}
        new = lambda node: made.get(node) or self._new[node]
        for old in self.graph.nodes:
            if old not in sketches:
                self.copy(old)
                continue
            for node in ancestors([sketches[old]], lambda node: node in self.graph.uses or node in made):
                made[node] = self.builder.add(node, map(new, node.inputs))
                self.context.note_new(node)
            if checks and old in checks:
                self.mark(map(new, ancestors([sketches[old]], lambda node: node in self.graph.uses)), checks[old])
            self._stand_for(old, new(sketches[old]))
        return self.finish()

    def finish(self) -> Graph:
        graph = self.builder.graph(self.graph.inputs, [self._new[node] for node in self.graph.outputs])
        return Graph(graph.inputs, graph.nodes, graph.outputs, edit=Edit(self.graph, self._new, self._checks))
