"""Which buffers a loop writes into, and which of those XLA copies at each step."""

from collections.abc import Sequence

from jax import lax

from jaxshape.backends.cost import FUSED, REPEATED
from jaxshape.backends.crossovers import crossovers_for
from jaxshape.ir.graph import Node, ancestors
from jaxshape.ir.properties import UPDATES, named
from jaxshape.rules.in_place.writes import writes_between
from jaxshape.rules.loops.loop import Loop

_REPEATED = REPEATED | named("ceil clamp cos floor integer_pow round sign sin")


def written_carries(loop: Loop) -> dict[Node, list[Node]]:
    """The buffers that a step changes only by writes, each with those."""
    return {carry: writes for carry in loop.carries if (writes := writes_between(carry, loop.next[carry]))}


def is_copied(loop: Loop, carry: Node, writes: Sequence[Node]) -> bool:
    """Whether XLA copies a carry at each step, because the write does not wait for every read of the old value."""
    is_ordered = loop.context.model.platform == "cpu" and crossovers_for("cpu")["orders_reads_first"]
    conflicts = _is_read_after if is_ordered else _is_read_beside
    return any(conflicts(loop, old, new) for old, new in zip([carry, *writes], writes, strict=False))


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


def _is_read_after(loop: Loop, old: Node, new: Node) -> bool:
    """Since jax 0.12.2 XLA runs the reads first, unless one is fused into a kernel that may wait for the write.

    A write to another buffer may, since that buffer's reads run first too.
    """
    awaited = set(ancestors([new], loop.is_input))
    reading, later, tested = {old}, {new}, set(loop.testing)
    for node in loop.nodes:
        if node is new or node in tested:
            continue
        if not later.isdisjoint(node.inputs):
            later.add(node)
        if not reading.isdisjoint(node.inputs):
            if node in later or (node.primitive in UPDATES and node not in awaited):
                return True
            if node.primitive in (_REPEATED if node in awaited else FUSED | {lax.gather_p}):
                reading.add(node)
    return any(node in reading and node.shape == old.shape for node in loop.returned)
