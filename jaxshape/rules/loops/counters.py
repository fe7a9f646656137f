"""Finds the integers that grow by a fixed amount at each step of a loop, and uses their known range."""

import operator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxshape.analysis.constants import uniform_value
from jaxshape.analysis.progressions import progression
from jaxshape.ir.graph import Node
from jaxshape.ir.properties import named
from jaxshape.rewrite.rule import rule
from jaxshape.rules.loops.loop import Loop, on_loop

_COMPARISONS = {lax.lt_p: operator.lt, lax.le_p: operator.le, lax.gt_p: operator.gt, lax.ge_p: operator.ge}
_ARITHMETIC: dict[Any, Any] = {
    **{lax.add_p: operator.add, lax.sub_p: operator.sub, lax.mul_p: operator.mul, lax.neg_p: operator.neg},
    **dict.fromkeys(named("broadcast_in_dim convert_element_type reshape squeeze"), operator.pos),
}


class Affine(NamedTuple):
    """An integer that equals `first + slope * i` at position `i` of the scanned axis, whichever way the scan runs."""

    first: int
    slope: int

    def ends(self, length: int) -> tuple[int, int]:
        return self.first, self.first + self.slope * (length - 1)

    def values(self, length: int, like: Node) -> Any:
        """Returns its values at all steps, stacked as a scan would stack the node `like`."""
        positions = lax.broadcasted_iota(like.dtype, (length, *like.shape), 0)
        wrapped = lambda number: np.array(number).astype(like.dtype)
        return positions * wrapped(self.slope) + wrapped(self.first)


def _is_integer(node: Node) -> bool:
    return isinstance(dtype := getattr(node.aval, "dtype", None), np.dtype) and dtype.kind in "iu"


def _known_integer(node: Any) -> int | None:
    value = uniform_value(node)
    return int(value) if value is not None and value.dtype.kind in "iu" else None


def _fitting(affine: Affine, length: int, dtype: Any) -> Affine | None:
    """Returns `affine` if all its values fit the type, and otherwise None."""
    limits = np.iinfo(dtype)
    return affine if all(limits.min <= end <= limits.max for end in affine.ends(length)) else None


def _increment(loop: Loop, carry: Node) -> int | None:
    """Returns by how much an integer carry grows at each step, or None if that is unknown."""
    following = loop.next[carry]
    if following.primitive in (lax.add_p, lax.sub_p):
        left, right = following.inputs
        if left is carry and (number := _known_integer(right)) is not None:
            return number if following.primitive is lax.add_p else -number
        if right is carry and following.primitive is lax.add_p:
            return _known_integer(left)
    return None


def affine_integers(loop: Loop) -> dict[Node, Affine]:
    """Returns the scalar integers in a scan's body that are affine in the step, and never overflow.

    A comparison that gives the same answer at every step is included, as the constant 0 or 1.
    """
    length = loop.length
    counted = {x: progression(value) for x, value in loop.xs.items() if x.size == 1}
    found = {x: Affine(run.start, run.steps[0]) for x, run in counted.items() if run}
    for carry in loop.carries:
        start, step = _known_integer(loop.init[carry]), _increment(loop, carry)
        if start is not None and step is not None and carry.size == 1:
            affine = Affine(start + step * (length - 1), -step) if loop.reverse else Affine(start, step)
            if _fitting(affine, length, carry.dtype):
                found[carry] = affine
    for node in loop.nodes:
        if not node.has_results and node.size == 1 and (derived := _affine_of(node, found, length)):
            found[node] = derived
    return found


def _affine_of(node: Node, found: dict[Node, Affine], length: int) -> Affine | None:
    """Returns the result of an operation on affine integers, from its values at the first and the last position."""
    operands: list[Any] = [found.get(operand) for operand in node.inputs]
    if (number := _known_integer(node)) is not None:
        return Affine(number, 0)
    if node.primitive is lax.select_n_p and operands[0] and node.inputs[0].dtype == bool and len(operands) == 3:
        return operands[1 + operands[0].first]
    operation = (_ARITHMETIC if _is_integer(node) else _COMPARISONS).get(node.primitive)
    if not operation or None in operands or (node.primitive is lax.mul_p and all(x.slope for x in operands)):
        return None
    first, last = map(operation, *(x.ends(length) for x in operands))
    if node.primitive in _COMPARISONS:
        return Affine(int(first), 0) if first == last else None
    return _fitting(Affine(first, (last - first) // (length - 1)), length, node.dtype)


@rule(
    lax.scan_p,
    family="loops",
    numerics="exact",
    gain="none",
    fires=(lambda x: lax.fori_loop(1, 4, lambda i, s: s + x[i - 1], x[0]), "f32[4]"),
    skips=(lambda x: lax.fori_loop(0, 4, lambda i, s: s + x[i - 1], x[0]), "f32[4]"),
)
@on_loop
def settle_counters(loop: Loop) -> Any:
    """A comparison of a counter that is the same at every step is a constant, and a stacked counter is a range."""
    if not loop.is_counted:
        return None
    known = affine_integers(loop)
    checks = [node for node in known if node.primitive in _COMPARISONS]
    for node in checks:
        loop.replace(node, jnp.full(node.shape, bool(known[node].first)))
    stacked = {y: known[y].values(loop.length, y) for y in loop.used_ys if y in known and _is_integer(y)}
    return loop.rebuilt(stacked=stacked) if checks or stacked else None


def _trips(loop: Loop) -> int | None:
    """Returns how many steps a `while` makes if its test compares a counter with a known bound, or else None."""
    test: Any = loop.test
    if test.primitive not in _COMPARISONS or loop.is_batched:
        return None
    for sign, (counter, bound) in ((1, test.inputs), (-1, test.inputs[::-1])):
        if counter.primitive is lax.convert_element_type_p and counter.inputs[0].dtype == counter.dtype:
            counter = counter.inputs[0]
        if counter in loop.init:
            start, stop, step = _known_integer(loop.init[counter]), _known_integer(bound), _increment(loop, counter)
            direction = sign if test.primitive in (lax.lt_p, lax.le_p) else -sign
            if start is not None and stop is not None and step and step * direction > 0:
                count = max(-((start - stop - direction * (test.primitive in (lax.le_p, lax.ge_p))) // step), 0)
                return count if count < 2**31 and _fitting(Affine(start, step), count + 1, counter.dtype) else None
    return None


def _until(keeps_going: Any) -> Any:
    return lambda x: lax.while_loop(keeps_going, lambda c: (c[0] + 2, jnp.sin(c[1])), (0, x))


@rule(
    lax.while_p,
    family="loops",
    numerics="exact",
    gain="none",
    fires=(_until(lambda c: c[0] < 5), "f32[]"),
    skips=(_until(lambda c: c[0] < c[1]), "f32[]"),
)
@on_loop
def count_trips(loop: Loop) -> Any:
    """A `while` that counts from one known integer to another is a scan, and the rules for scans apply to it."""
    if trips := _trips(loop):
        loop.test, loop.length = None, trips
        return loop.rebuilt()
