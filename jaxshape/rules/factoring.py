"""A factor that two terms share is multiplied in once."""

from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxshape.analysis.sizes import same_shape
from jaxshape.rewrite.rule import rule
from jaxshape.rewrite.values import Value


def _is_wide(x: Value) -> bool:
    """In a narrow type, the new sum could leave the range."""
    return x.dtype.itemsize >= 4 and x.dtype.kind in "fc"


def _scalings(x: Value) -> list[tuple[Value, Any]]:
    """The ways to read `x` as a whole array times a broadcast one."""
    if x.primitive is not lax.mul_p or x.uses > 1:
        return [(x, 1)]
    pairs = x.inputs, x.inputs[::-1]
    return [(x, 1), *((a, b) for a, b in pairs if same_shape(a.shape, x.shape) and not same_shape(b.shape, x.shape))]


@rule(
    lax.add_p,
    lax.sub_p,
    numerics="real",
    gain="none",
    fires=(lambda g, h: g + g * h, "f32[4, 3]", "f32[3]"),
    skips=(lambda g, h: g + g * h, "f32[4, 3]", "f32[4, 3]"),
)
def factor_scaled_array(total: Value) -> Any:
    """g a + g b = g (a + b), for broadcast a and b. The derivative of `tanh` has this form, which hides a product."""
    left, right = total.inputs
    if not _is_wide(total) or lax.mul_p not in (left.primitive, right.primitive):
        return None
    for array, a in _scalings(left):
        for other, b in _scalings(right):
            if array is other and same_shape(array.shape, total.shape):
                return array * (a + b if total.primitive is lax.add_p else a - b)


@rule(
    lax.add_p,
    lax.sub_p,
    numerics="real",
    gain="estimated",
    fires=(lambda x, a, b: x @ a + x @ b, "f32[128, 64]", "f32[64, 64]", "f32[64, 64]"),
    skips=(lambda x, a, b: x @ a + x @ b, "f32[64]", "f32[64, 64]", "f32[64, 64]"),
)
def factor_matrix_product(total: Value) -> Any:
    """x a + x b = x (a + b)"""
    left, right = total.inputs
    if not (left.primitive is right.primitive is lax.dot_general_p and left.params == right.params):
        return None
    if not (_is_wide(total) or jnp.issubdtype(total.dtype, jnp.integer)):
        return None
    for side in (0, 1):
        a, b = left.inputs[1 - side], right.inputs[1 - side]
        is_alike = same_shape(a.shape, b.shape) and a.dtype == b.dtype == total.dtype
        if left.inputs[side] is right.inputs[side] and is_alike:
            operands = [left.inputs[side], total.primitive.bind(a, b)]
            return lax.dot_general_p.bind(*(operands[::-1] if side else operands), **left.params)


@rule(
    lax.dot_general_p,
    numerics="real",
    gain="estimated",
    fires=(lambda a, v: a.conj() @ v, "c64[64, 64]", "c64[64]"),
    skips=(lambda a, b: a.conj() @ b, "c64[64, 64]", "c64[64, 64]"),
)
def conjugate_the_small_side(product: Value) -> Any:
    """conj(a) v = conj(a conj(v))"""
    for side, operand in enumerate(product.inputs):
        is_transposed = operand.primitive is lax.transpose_p
        inner = operand.inputs[0] if is_transposed else operand
        if inner.primitive is lax.conj_p and inner.inputs[0].dtype == product.inputs[1 - side].dtype == product.dtype:
            plain = lax.transpose(inner.inputs[0], operand.permutation) if is_transposed else inner.inputs[0]
            operands = [plain, lax.conj(product.inputs[1 - side])]
            return lax.conj(lax.dot_general_p.bind(*(operands[::-1] if side else operands), **product.params))
