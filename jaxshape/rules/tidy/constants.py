"""Drops arithmetic that changes nothing."""

import itertools
from typing import Any

from jax import lax

from jaxshape.analysis.constants import uniform_value
from jaxshape.analysis.sizes import same_shape
from jaxshape.ir.properties import named
from jaxshape.rewrite.values import Value
from jaxshape.rules.tidy import tidying_rule


@tidying_rule(
    named("add sub mul"),
    family="constants",
    fires=(lambda i: 1 * i + 0 * i, "i32[2]"),
    skips=(lambda x: x + 0, "f32[2]"),
)
def drop_neutral_operand(x: Value) -> Any:
    """i + 0 = i - 0 = 1 i = i for integers, so that equal indices are one value. For floats, -0.0 + 0 is not -0.0."""
    orders = itertools.permutations(x.inputs) if x.primitive is not lax.sub_p else [x.inputs]
    for kept, other in orders if x.dtype.kind in "iu" else ():
        if uniform_value(other) == int(x.primitive is lax.mul_p) and same_shape(kept.shape, x.shape):
            return kept
