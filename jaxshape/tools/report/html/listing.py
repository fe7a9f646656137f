"""Two graphs as lines of text, each marked where it has something that the other has not."""

import functools
import itertools
import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from jaxshape.compat import is_numeric, type_name
from jaxshape.compat.jaxprs import bodies
from jaxshape.ir.builder import body_graph
from jaxshape.ir.graph import Graph, Node, constant_p, input_p, result_p
from jaxshape.ir.origin import Source

# The bodies of the rest, such as a sort's comparator, are no code of the user's.
_OPENED = ("scan", "while", "cond", "jit", "remat2", "shard_map", "optimized", "keep")


@dataclass(eq=False)
class Line:
    """An input or an operation. Those of a body come before the loop or the call that holds them."""

    node: Node
    results: tuple[str, ...]
    arguments: tuple[str, ...] = ()  # as they are written
    operands: tuple[str, ...] = ()  # the results of the lines that it depends on
    inside: tuple[str, ...] = ()  # the loops, branches and calls around it
    changed: bool = False

    @property
    def is_input(self) -> bool:
        return self.node.primitive is input_p

    @property
    def text(self) -> str:
        assigned = f"{', '.join(self.results)}: {type_of(self.node)} = " if self.results else ""
        call = f"{self.node.operation[0].name}({', '.join(self.arguments)})"
        return clipped(f"{'│ ' * len(self.inside)}{assigned}{call}", 160)


@dataclass
class Listing:
    """A graph as lines, with a name for each value."""

    inputs: list[Line] = field(default_factory=list)
    operations: list[Line] = field(default_factory=list)
    names: dict[Node, str] = field(default_factory=dict)
    outputs: set[Node] = field(default_factory=set)  # of the bodies too

    @functools.cached_property
    def results(self) -> dict[Source, list[Node]]:
        """For each line of the user's code, the values that are returned or that another line reads."""
        nodes = dict.fromkeys(line.node for line in self.operations)
        read = (x for node in nodes for x in node.inputs if x.origin.source != node.origin.source)
        wanted = {node.producer for node in (*read, *self.outputs)}
        found: dict[Source, list[Node]] = defaultdict(list)
        for node in filter(wanted.__contains__, nodes):
            found[node.origin.source].append(node)
        return found


class Diff:
    """The listings of a graph before and after rewriting. `twins` has the old node of each one that is unchanged."""

    def __init__(self, before: Graph, after: Graph, names: Sequence[str]) -> None:
        self.before = _listed(before, names)
        self.after = self.before if after is before else _listed(after, names)
        self.twins: dict[Node, Node] = {}
        old, new = self.before.operations, self.after.operations
        # A node that a rewrite has only moved keeps its origin, except in a body, which is imported anew.
        for place in (lambda x: x.origin), (lambda x: x.origin.source):
            old, new = self._match(old, new, place)
        for line in (*old, *new):
            line.changed = True

    def _match(self, old: list[Line], new: list[Line], place: Callable[[Node], Hashable]) -> tuple[list[Line], ...]:
        """Pairs lines that do the same at the same place, and returns the rest."""

        def key(node: Node) -> Hashable:
            return place(node), node.operation[0], node.avals, *(operand.aval for operand in node.inputs)

        waiting: dict[Hashable, list[Line]] = defaultdict(list)
        for line in reversed(old):
            waiting[key(line.node)].append(line)
        paired: set[Line] = set()
        for line in new:
            if candidates := waiting[key(line.node)]:
                self.twins[line.node] = candidates[-1].node
                paired.update((line, candidates.pop()))
        return tuple([line for line in lines if line not in paired] for lines in (old, new))


def stretches(lines: Sequence[Line]) -> Iterator[tuple[bool, str, str, str]]:
    """Groups neighbouring lines that have one source line and are all changed or all unchanged.

    Yields whether they changed, the source line, the first line and the rest.
    """
    shown = ""
    for (changed, place), run in itertools.groupby(lines, lambda x: (x.changed, short(x.node.origin.source))):
        first, *rest = (line.text for line in run)
        yield changed, "" if place == shown else place, first, "\n".join(rest)
        shown = place


def clipped(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def type_of(node: Node) -> str:
    return ", ".join(map(type_name, node.avals))


@functools.lru_cache(maxsize=1024)
def short(source: str) -> str:
    """A short name for a line of the user's code."""
    if not isinstance(source, Source) or not source.file:
        return ""
    return f"{_function(source) if _is_cell(source) else os.path.basename(source.file)}:{source.line}"


def heading(source: Source) -> str:
    if not source.file:
        return "an unknown place"
    return _function(source) if _is_cell(source) else f"{_function(source)}, in {os.path.basename(source.file)}"


def _function(source: Source) -> str:
    return source.function.rpartition("<locals>.")[2]


def _is_cell(source: Source) -> bool:
    """Whether the line is in a notebook's cell, whose file name means nothing to the user."""
    return "ipykernel_" in source.file or source.file.startswith("<ipython-input")


def _listed(graph: Graph, names: Sequence[str]) -> Listing:
    listing = Listing()
    for place, (node, name) in enumerate(zip(graph.inputs, names, strict=True)):
        listing.names[node] = name or f"input{place}"
        listing.inputs.append(Line(node, (listing.names[node],)))
    _add(listing, graph, dict(listing.names), inside=())
    return listing


def _add(listing: Listing, graph: Graph, feeds: dict[Node, str], inside: tuple[str, ...]) -> list[str]:
    """Adds the nodes of a graph to the listing, and returns the names of its outputs.

    `feeds` names the result from which each value comes.
    """
    names, results = listing.names, dict[Node, tuple[str, ...]]()
    for node in graph.nodes:
        if node.primitive is constant_p:
            names[node] = feeds[node] = _constant(node)
        elif node.primitive is result_p:
            names[node] = feeds[node] = results[node.producer][node.index]
        else:
            operands = [feeds[operand] for operand in node.inputs]
            deeper = (*inside, node.operation[0].name)
            opened = bodies(node.operation[1]) if deeper[-1] in _OPENED else ()
            inner = [name for body in opened for name in _add_body(listing, body_graph(body), operands, deeper)]
            label = f"v{len(listing.inputs) + len(listing.operations)}"
            results[node] = tuple(f"{label}.{i}" for i in range(len(node.avals))) if node.has_results else (label,)
            names[node] = feeds[node] = label
            arguments = tuple(names[operand] for operand in node.inputs)
            listing.operations.append(Line(node, results[node], arguments, tuple(inner or operands), inside))
    listing.outputs.update(graph.outputs)
    return [feeds[node] for node in graph.outputs]


def _add_body(listing: Listing, body: Graph, operands: Sequence[str], inside: tuple[str, ...]) -> list[str]:
    listing.names |= {node: f"in{place}" for place, node in enumerate(body.inputs)}
    feeds = dict(zip(reversed(body.inputs), reversed(operands), strict=False))  # a body takes the last operands
    return _add(listing, body, dict.fromkeys(body.inputs, "") | feeds, inside)


def _constant(node: Node) -> str:
    is_number = not node.shape and is_numeric(node.aval) and node.dtype.kind in "biufc"
    return f"{np.asarray(node.value).item():.6g}" if is_number else "constant"
