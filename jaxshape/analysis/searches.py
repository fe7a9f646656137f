"""How JAX spells `searchsorted`."""

from jaxshape.ir.builder import body_graph
from jaxshape.ir.graph import Node

_SIDES = {"le_to": "left", "lt_to": "right", "le": "left", "lt": "right"}


def bisection_side(loop: Node) -> str | None:
    """The `side` of JAX's own bisection, a scan of `(table, queries, low, high)`. None for any other loop."""
    if not loop.origin.in_library or loop.origin.callee != "_searchsorted_scan_impl":
        return None
    sides = [_SIDES[x.primitive.name] for x in body_graph(loop.jaxpr).nodes if x.primitive.name in _SIDES]
    return sides[0] if len(sides) == 1 else None
