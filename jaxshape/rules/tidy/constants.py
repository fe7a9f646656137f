"""Computes small constants and empty arrays before the program runs."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import dtypes, lax

from jaxshape.analysis.constants import reads_hoisted
from jaxshape.analysis.folding import FOLDABLE, is_counted, known_value
from jaxshape.analysis.sizes import known_empty, same_count
from jaxshape.ir.properties import ELEMENTWISE, REDUCTIONS, VIEWS, named
from jaxshape.rewrite.values import Value
from jaxshape.rules.tidy import tidying_rule

_OF_NOTHING = {lax.reduce_sum_p: 0, lax.reduce_prod_p: 1, lax.reduce_or_p: 0, lax.dot_general_p: 0}


@tidying_rule(
    FOLDABLE - {lax.iota_p, lax.broadcast_in_dim_p},
    family="constants",
    fires=(lambda x: x * (jnp.array([1.0, 2.0]) / 4 + 1), "f32[2]"),
    skips=(lambda x: x * (jnp.arange(2) + 1), "i32[2]"),
)
def fold_constants(x: Value) -> Any:
    """Computes arithmetic on small constants now. Values from `iota` wait, since other rules recognize their form."""
    if (value := known_value(x)) is not None and not is_counted(x):
        return _folded(x, value)


@tidying_rule(
    FOLDABLE - {lax.iota_p, lax.broadcast_in_dim_p},
    family="constants",
    fires=(lambda x: x * (jnp.arange(2) + 1), "i32[2]"),
    skips=(lambda x: x * (jnp.arange(5000) + 1), "i32[5000]"),
)
def fold_counted_constants(x: Value) -> Any:
    """Computes small values that come from `iota`, such as `eye` and `tril`, once no other rule looks for them."""
    if (value := known_value(x)) is not None:
        return _folded(x, value)


def _folded(x: Value, value: np.ndarray) -> Any:
    """Returns `value` as a constant to replace `x`.

    A repeated number stays a broadcast, by which rules know zeros and ones.
    """
    if x.primitive is lax.convert_element_type_p and x.ndim == 0:
        return None  # a converted number is how JAX spells a literal, and every analysis reads it as one
    if value.ndim and value.size and value.tobytes() == value.flat[0].tobytes() * value.size:
        return lax.broadcast(x.constant(value.flat[0]), x.shape)
    return None if value.size > 1 and reads_hoisted(x.node) else x.constant(value)


@tidying_rule(
    ELEMENTWISE | VIEWS | REDUCTIONS | named("concatenate pad dot_general gather dynamic_slice cumsum"),
    family="constants",
    fires=(lambda x, y: x @ y, "f32[3, 0]", "f32[0, 2]"),
    skips=(lambda x, y: x @ y, "f32[3, 1]", "f32[1, 2]"),
)
def fold_empty_arrays(x: Value) -> Any:
    """Replaces an array without elements, or a sum or product of no terms, by a constant."""
    operand = x.node.inputs[0]
    if not (0 in x.shape or 0 in operand.shape) or not isinstance(x.dtype, np.dtype) or x.dtype == dtypes.float0:
        return None
    if x.primitive is lax.reshape_p and not same_count(operand.shape, x.shape):
        return None  # it may yet fail
    if x.primitive is lax.pad_p:
        return lax.broadcast(x.inputs[1], x.shape)
    fill = 0 if known_empty(x.shape) else _OF_NOTHING.get(x.primitive)
    if fill is not None:
        return lax.broadcast(x.constant(np.array(fill, x.dtype)), x.shape)
