"""Values that are known before the program runs: small constants, and arrays without elements."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import dtypes, lax

from jaxshape.analysis.constants import reads_hoisted
from jaxshape.analysis.folding import FOLDABLE, is_counted, known_value
from jaxshape.analysis.sizes import known_empty, same_count
from jaxshape.ir.properties import ELEMENTWISE, REDUCTIONS, VIEWS, named
from jaxshape.rewrite.rule import rule
from jaxshape.rewrite.values import Value

_OF_NOTHING = {lax.reduce_sum_p: 0, lax.reduce_prod_p: 1, lax.reduce_or_p: 0, lax.dot_general_p: 0}


@rule(
    FOLDABLE - {lax.iota_p, lax.broadcast_in_dim_p},
    family="constants",
    numerics="exact",
    gain="none",
    fires=(lambda x: x * (jnp.array([1.0, 2.0]) / 4 + 1), "f32[2]"),
    skips=(lambda x: x * (jnp.arange(2) + 1), "i32[2]"),
)
def fold_constants(x: Value) -> Any:
    """Arithmetic on small constants is done now. What comes from `iota` waits: its form shows its structure."""
    if (value := known_value(x)) is not None and not is_counted(x):
        return _folded(x, value)


@rule(
    FOLDABLE - {lax.iota_p, lax.broadcast_in_dim_p},
    family="constants",
    numerics="exact",
    gain="none",
    fires=(lambda x: x * (jnp.arange(2) + 1), "i32[2]"),
    skips=(lambda x: x * (jnp.arange(5000) + 1), "i32[5000]"),
)
def fold_counted_constants(x: Value) -> Any:
    """Once no rule looks for `eye`, `tril` or a range any more, the small ones are constants like others."""
    if (value := known_value(x)) is not None:
        return _folded(x, value)


def _folded(x: Value, value: np.ndarray) -> Any:
    """Copies of one number stay a broadcast, which is how other rules know zeros and ones."""
    if x.primitive is lax.convert_element_type_p and x.ndim == 0:
        return None  # a converted number is how JAX spells a literal, and every analysis reads it as one
    if value.ndim and value.size and value.tobytes() == value.flat[0].tobytes() * value.size:
        return lax.broadcast(x.constant(value.flat[0]), x.shape)
    return None if value.size > 1 and reads_hoisted(x.node) else x.constant(value)


@rule(
    ELEMENTWISE | VIEWS | REDUCTIONS | named("concatenate pad dot_general gather dynamic_slice cumsum"),
    family="constants",
    numerics="exact",
    gain="none",
    fires=(lambda x, y: x @ y, "f32[3, 0]", "f32[0, 2]"),
    skips=(lambda x, y: x @ y, "f32[3, 1]", "f32[1, 2]"),
)
def fold_empty_arrays(x: Value) -> Any:
    """An array without elements needs no computing, and neither does a sum or a product of nothing."""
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
