"""Which buffers a loop writes into, and which of those XLA copies at each step."""

from collections.abc import Sequence

from jaxshape.analysis.cost import REPEATED
from jaxshape.ir.graph import Node, ancestors
from jaxshape.ir.properties import named
from jaxshape.passes.in_place.windows import writes_between
from jaxshape.passes.loops.loop import Loop

_REPEATED = REPEATED | named("ceil clamp cos floor integer_pow round sign sin")


def written_carries(loop: Loop) -> dict[Node, list[Node]]:
    """The buffers that a step changes only by writes, each with those."""
    return {carry: writes for carry in loop.carries if (writes := writes_between(carry, loop.next[carry]))}


def is_copied(loop: Loop, carry: Node, writes: Sequence[Node]) -> bool:
    """Whether XLA copies a carry at each step, because the write does not wait for every read of the old value."""
    return any(_is_read_beside(loop, old, new) for old, new in zip([carry, *writes], writes, strict=False))


def _is_read_beside(loop: Loop, old: Node, new: Node) -> bool:
    """A cheap read is fused into each of its users. A costly one is stored, and only its own turn counts."""
    awaited = set(ancestors([new], loop.is_input))
    reading, tested = {old}, set(loop.testing)  # a test is over before the step starts
    for node in loop.nodes:
        if node is not new and node not in tested and not reading.isdisjoint(node.inputs):
            if node not in awaited:
                return True
            if node.primitive in _REPEATED:
                reading.add(node)
    return not reading.isdisjoint(loop.returned)
