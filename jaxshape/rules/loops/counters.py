"""What follows from knowing the range of a loop's counters."""

from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxshape.rewrite.rule import rule
from jaxshape.rules.loops.lines import COMPARISONS, Line, fitting, increment, is_integer, known_integer, lines
from jaxshape.rules.loops.loop import Loop, on_loop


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
    """A check on a counter that comes out the same at every step is dropped, and a stacked counter is a range."""
    if not loop.is_counted:
        return None
    known = lines(loop)
    checks = [node for node in known if node.primitive in COMPARISONS]
    for node in checks:
        loop.replace(node, jnp.full(node.shape, bool(known[node].first)))
    stacked = {y: known[y].values(loop.length, y) for y in loop.used_ys if y in known and is_integer(y)}
    return loop.rebuilt(stacked=stacked) if checks or stacked else None


def _trips(loop: Loop) -> int | None:
    """How often `counter < bound`, or its like, holds."""
    test: Any = loop.test
    if test.primitive not in COMPARISONS or loop.is_batched:
        return None
    for sign, (counter, bound) in ((1, test.inputs), (-1, test.inputs[::-1])):
        if counter.primitive is lax.convert_element_type_p and counter.inputs[0].dtype == counter.dtype:
            counter = counter.inputs[0]
        if counter in loop.init:
            start, stop, step = known_integer(loop.init[counter]), known_integer(bound), increment(loop, counter)
            direction = sign if test.primitive in (lax.lt_p, lax.le_p) else -sign
            if start is not None and stop is not None and step and step * direction > 0:
                count = max(-((start - stop - direction * (test.primitive in (lax.le_p, lax.ge_p))) // step), 0)
                return count if count < 2**31 and fitting(Line(start, step), count + 1, counter.dtype) else None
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
