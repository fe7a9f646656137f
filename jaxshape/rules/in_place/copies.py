"""Predicts which of the buffers that a loop writes into XLA will copy at each step."""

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
    """Returns the carries that a step changes only by small writes, each with its writes."""
    return {carry: writes for carry in loop.carries if (writes := writes_between(carry, loop.next[carry]))}


def is_copied(loop: Loop, carry: Node, writes: Sequence[Node]) -> bool:
    """Whether XLA copies a carry at each step, because the write does not wait for every read of the old value."""
    is_ordered = loop.context.model.platform == "cpu" and crossovers_for("cpu")["orders_reads_first"]
    conflicts = _is_read_after if is_ordered else _is_read_beside
    return any(conflicts(loop, old, new) for old, new in zip([carry, *writes], writes, strict=False))


def _is_read_beside(loop: Loop, old: Node, new: Node) -> bool:
    """Whether the old buffer may be read after the write `new`, because the write does not depend on that read.

    XLA repeats a cheap read inside each of its users, so these count as reads too.
    """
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
    """Whether the old buffer may be read after the write `new`, on jax 0.12.2 and later.

    XLA there runs reads first, unless one is fused into a kernel that depends on the write, or into a write to another
    buffer.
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
