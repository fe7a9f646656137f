"""Whether two readings of one value meet again, so that a difference in their last bits could show."""

from collections.abc import Iterable

from jaxshape.ir.graph import Graph, Node
from jaxshape.ir.properties import named

_SUMS = named("reduce_sum dot_general conv_general_dilated")


def meet_unsummed(graph: Graph, left: Iterable[Node], right: Iterable[Node]) -> bool:
    """Whether one operation depends on both groups with no sum on the way, which would add rounding of its own."""
    return not _unsummed_descendants(graph, left).isdisjoint(_unsummed_descendants(graph, right))


def _unsummed_descendants(graph: Graph, sources: Iterable[Node]) -> set[Node]:
    pending = list(sources)
    found = set(pending)
    for node in pending:
        users = [user for user in graph.users[node] if user not in found and user.primitive not in _SUMS]
        found.update(users)
        pending += dict.fromkeys(users)
    return found
