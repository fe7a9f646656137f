"""Gives each checked rewrite its test and its fallback, once the rules of a stage have settled.

Until then a checked rewrite is only a mark on its nodes, so other rules see through it, and several rewrites of one
value share one check. A region ends at the first values that the stage began with. Each such value becomes
`checked(test, fast value, *operands)`, whose fallback computes it as the stage found it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from jaxshape.backends.cost import is_stored
from jaxshape.ir.checked import Fallback, checked_p, provided_p
from jaxshape.ir.export import to_jaxpr
from jaxshape.ir.graph import Check, Graph, Node, ancestors, constant_p, input_p
from jaxshape.ir.properties import named
from jaxshape.rewrite.accuracy import tests_of
from jaxshape.rewrite.context import Context
from jaxshape.rewrite.editor import Editor
from jaxshape.rewrite.lineage import Lineage, has_checks, lineage
from jaxshape.rewrite.magnitudes import Magnitudes, all_pass

_SUMS = named("add sub")


def with_checks(versions: Sequence[Graph], context: Context) -> Graph | None:
    """The last version of a graph, with its checks. None if a fallback would have to repeat an effect."""
    graph = versions[-1]
    if not any(map(has_checks, versions, versions[1:])):
        return graph if graph.edit is None else replace(graph, edit=None)
    found = lineage(versions)
    checks = _spread(graph, found)
    found = _with_sums_joined(graph, found, checks)
    if any(not node.is_pure for node in checks):
        return None
    editor, places = Editor(graph, context), {node: place for place, node in enumerate(graph.nodes)}
    sizes = Magnitudes(editor)
    for node in graph.nodes:
        if node.primitive is provided_p:
            editor.assign(node, [editor.new(node.inputs[0])])
        else:
            editor.copy(node)
        if node not in checks or node not in found.originals:
            continue
        with editor.tracing(node.origin):
            tests = list(tests_of(_region(node, checks, found), checks[node], sizes))
        if not tests:
            continue
        if (written := _as_written(node, graph, found, places)) is None:
            return None
        with editor.tracing(node.origin):
            operands = [editor.view(_at_hand(x, found, editor)) for x in written.inputs]
            passed = all_pass(tests)
            fallback = Fallback(to_jaxpr(written, "as_written"))
            editor.replace(node, checked_p.bind(passed, editor.value(node), *operands, fallback=fallback))
    return replace(editor.finish(), edit=None)


def _spread(graph: Graph, found: Lineage) -> dict[Node, set[Check]]:
    """The checks of each node. They pass from a value that the stage did not begin with to all its readers."""
    checks: dict[Node, set[Check]] = {}
    for node in graph.nodes:
        passed_on = (checks[x] for x in node.inputs if x in checks and x not in found.originals)
        if own := set(found.checks.get(node, ())).union(*passed_on):
            checks[node] = own
    return checks


def _with_sums_joined(graph: Graph, found: Lineage, checks: dict[Node, set[Check]]) -> Lineage:
    """Lets a sum of checked values stand for them in `checks`. One fallback then computes what they share."""
    terms: set[Node] = set()
    for node in graph.nodes:
        is_sum = node.primitive in _SUMS and node in found.originals
        if is_sum and all(x in checks and graph.uses[x] == node.inputs.count(x) for x in node.inputs):
            checks[node] = checks.get(node, set()).union(*map(checks.__getitem__, node.inputs))
            terms.update(node.inputs)
    originals = {new: old for new, old in found.originals.items() if new not in terms}
    return Lineage(originals, {old: new for old, new in found.successors.items() if new not in terms}, found.checks)


def _region(root: Node, checks: Mapping[Node, set[Check]], found: Lineage) -> list[Node]:
    """The operations behind `root`, as far as they are new or come from the same rewrite."""
    return ancestors([root], lambda x: x in found.originals and checks[root].isdisjoint(checks.get(x, ())))


def _as_written(root: Node, graph: Graph, found: Lineage, places: Mapping[Node, int]) -> Graph | None:
    """The original form of `root`, from the values that are at hand before it. None if it is not pure."""

    def is_given(old: Node) -> bool:
        if old.primitive is input_p or (old.primitive is constant_p and old.ndim > 0):
            return True
        new = found.successors.get(old)
        if new is None or not old.inputs or places.get(new, -1) >= places[root]:
            return False
        return not old.is_pure or is_stored(new, graph)

    nodes = ancestors([found.originals[root]], is_given)
    if not nodes or not all(node.is_pure for node in nodes):
        return None
    operands = dict.fromkeys(x for node in nodes for x in node.inputs if is_given(x))
    return Graph(tuple(operands), tuple(nodes), (found.originals[root],))


def _at_hand(old: Node, found: Lineage, editor: Editor) -> Node:
    return editor.builder.add(old) if old.primitive is constant_p else editor.new(found.successors[old])
