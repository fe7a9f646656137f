"""Follows values through the edits of a graph: which original value each one equals, and which need a check."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from jaxshape.ir.graph import Check, Edit, Graph, Node


class Lineage(NamedTuple):
    originals: Mapping[Node, Node]  # for a node of the last graph, a node of the first that has its value
    successors: Mapping[Node, Node]  # the other way around
    checks: Mapping[Node, set[Check]]  # for a node of the last graph, the checked rewrites that it comes from


def has_checks(source: Graph, result: Graph) -> bool:
    """Whether a checked rewrite was among the edits from `source` to `result`."""
    return any(edit.checks for edit, _ in _edits(source, result))


def lineage(versions: Sequence[Graph]) -> Lineage:
    """How the last of the `versions` relates to the first.

    Each is what one rule, or one sweep, made of the one before.
    """
    successors = {node: node for node in (*versions[0].inputs, *versions[0].nodes) if not node.has_results}
    checks: dict[Node, set[Check]] = {}
    for source, result in itertools.pairwise(versions):
        for edit, graph in reversed(list(_edits(source, result))):
            alive = {old: new for old, new in edit.successors.items() if type(new) is Node and new in graph.uses}
            successors = {first: alive[node] for first, node in successors.items() if node in alive}
            checks = _inherited(checks, edit, alive)
    originals = {node: first for first, node in reversed(successors.items())}
    return Lineage(originals, successors, checks)


def _edits(source: Graph, result: Graph) -> Iterator[tuple[Edit, Graph]]:
    """The edits from `source` to `result`, each with the graph that it gave, the last one first.

    If no editor made a graph, only its inputs and outputs are matched.
    """
    while result is not source:
        edit = result.edit
        if edit is None:
            ends = zip((*source.inputs, *source.outputs), (*result.inputs, *result.outputs), strict=True)
            edit = Edit(source, {node: node for node in source.nodes} | dict(ends), {})
        yield edit, result
        result = edit.source


def _inherited(checks: Mapping[Node, set[Check]], edit: Edit, alive: Mapping[Node, Node]) -> dict[Node, set[Check]]:
    """The checks of each node after an edit.

    A node that is gone was merged into its readers, which inherit its checks.
    """
    pending = defaultdict(set, checks)
    found: dict[Node, set[Check]] = defaultdict(set)
    for node in edit.source.nodes:
        if node in pending and node in alive:
            found[alive[node]] |= pending[node]
        elif node in pending:
            for user in edit.source.users[node]:
                pending[user] |= pending[node]
    for node, check in edit.checks.items():
        found[node].add(check)
    return dict(found)
