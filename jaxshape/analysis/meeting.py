"""Whether two readings of one value meet again, so that a difference in their last bits could show."""

import itertools
from collections.abc import Hashable, Iterable, Mapping

from jaxshape.ir.graph import Graph, Node
from jaxshape.ir.properties import named

_SUMS = named("reduce_sum dot_general conv_general_dilated")


def meet_unsummed(graph: Graph, left: Iterable[Node], right: Iterable[Node]) -> bool:
    """Whether one operation depends on both groups with no sum on the way, which would add rounding of its own."""
    return not _unsummed_descendants(graph, left).isdisjoint(_unsummed_descendants(graph, right))


def differ_and_meet(graph: Graph, readings: Mapping[Node, Hashable]) -> bool:
    """Whether two readings of different forms meet. Those of one form run the same kernel, and are rounded alike."""
    forms: dict[Hashable, list[Node]] = {}
    for node, form in readings.items():
        forms.setdefault(form, []).append(node)
    return any(meet_unsummed(graph, *pair) for pair in itertools.combinations(forms.values(), 2))


def _unsummed_descendants(graph: Graph, sources: Iterable[Node]) -> set[Node]:
    pending = list(sources)
    found = set(pending)
    for node in pending:
        users = [user for user in graph.users[node] if user not in found and user.primitive not in _SUMS]
        found.update(users)
        pending += dict.fromkeys(users)
    return found
