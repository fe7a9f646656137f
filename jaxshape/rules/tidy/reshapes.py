"""Chains of reshapes, transposes and reversals become one step or none, so that other rules see through them."""

from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxshape.analysis.sizes import Shape, known_equal, same_count, same_shape
from jaxshape.ir.properties import is_broadcast, is_plain_reshape
from jaxshape.rewrite.rule import rule
from jaxshape.rewrite.values import Value


def is_reshape(x: Any) -> bool:
    """Whether `x` keeps all its operand's elements in order. A reshape that may yet fail has to stay."""
    if is_broadcast(x):  # between empty arrays, equal counts say nothing
        return _extra_units(x.inputs[0].shape, x.shape) is not None
    return is_plain_reshape(x) and same_count(x.inputs[0].shape, x.shape)


def _extra_units(short: Shape, long: Shape) -> list[int] | None:
    """The axes of size 1 without which `long` is `short`, if there are such."""
    extra: list[int] = []
    for axis, size in enumerate(long):
        matched = axis - len(extra)
        if matched == len(short) or not known_equal(size, short[matched]):
            extra.append(axis)
    is_match = len(long) - len(extra) == len(short) and all(known_equal(long[axis], 1) for axis in extra)
    return extra if is_match else None


def _reshaped(x: Any, shape: Shape) -> Any:
    """In the spelling that `jax.numpy` has for the same change, which is the one that other rules know."""
    if (axes := _extra_units(shape, x.shape)) is not None:
        return lax.squeeze(x, axes)
    if (axes := _extra_units(x.shape, shape)) is not None:
        return lax.expand_dims(x, axes)
    return lax.reshape(x, shape)


@rule(
    lax.reshape_p,
    lax.squeeze_p,
    lax.broadcast_in_dim_p,
    family="reshapes",
    numerics="exact",
    gain="none",
    fires=(lambda x: x.reshape(12)[None].reshape(3, 4), "f32[3, 4]"),
    skips=(lambda x: x.reshape(4, 3).T.reshape(12), "f32[3, 4]"),
)
def merge_reshapes(x: Value) -> Any:
    """Of several reshapes in a row only the last counts, and not even that if it restores the shape."""
    (operand,) = x.inputs
    if is_reshape(operand) and is_reshape(x):
        return _reshaped(operand.inputs[0], x.shape)
    if same_shape(operand.shape, x.shape) and is_reshape(x):
        return operand


@rule(
    lax.transpose_p,
    family="reshapes",
    numerics="exact",
    gain="none",
    fires=(lambda x: x.T.T, "f32[3, 4]"),
    skips=(lambda x: x.T, "f32[3, 3]"),
)
def merge_transposes(x: Value) -> Any:
    """Permutations compose."""
    (operand,) = x.inputs
    if operand.primitive is lax.transpose_p:
        return lax.transpose(operand.inputs[0], [operand.permutation[axis] for axis in x.permutation])
    if list(x.permutation) == list(range(x.ndim)):
        return operand


@rule(
    lax.rev_p,
    family="reshapes",
    numerics="exact",
    gain="none",
    fires=(lambda x: jnp.flip(jnp.flip(x), 0), "f32[3, 4]"),
    skips=(jnp.flip, "f32[3, 4]"),
)
def merge_reversals(x: Value) -> Any:
    """An axis that is reversed twice is as it was."""
    (operand,) = x.inputs
    if operand.primitive is lax.rev_p:
        axes = sorted(set(x.dimensions) ^ set(operand.dimensions))
        return lax.rev(operand.inputs[0], axes) if axes else operand.inputs[0]


@rule(
    lax.reduce_sum_p,
    family="reshapes",
    numerics="real",
    gain="none",
    fires=(lambda x: x.sum(1), "f32[3, 1]"),
    skips=(lambda x: x.sum(0), "f32[3, 1]"),
)
def drop_sum_of_one(total: Value) -> Any:
    """A sum of one term is that term. Gradients of broadcasts have many such."""
    (x,) = total.inputs
    if all(known_equal(x.shape[axis], 1) for axis in total.axes):
        return lax.reshape(x, total.shape)
