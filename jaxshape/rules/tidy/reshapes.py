"""Merges chains of reshapes and of transposes, so that other rules see through them."""

from typing import Any

from jax import lax

from jaxshape.analysis.sizes import Shape, known_equal, same_count, same_shape
from jaxshape.ir.indexing import indexing
from jaxshape.ir.properties import is_broadcast, is_plain_reshape
from jaxshape.rewrite.rule import rule
from jaxshape.rewrite.values import Value
from jaxshape.rules.tidy import tidying_rule


def _is_reshape(x: Any) -> bool:
    """Whether `x` provably keeps all its operand's elements in order. A reshape of unknown sizes may still fail."""
    if is_broadcast(x):  # between empty arrays, equal counts say nothing
        return _extra_units(x.inputs[0].shape, x.shape) is not None
    return is_plain_reshape(x) and same_count(x.inputs[0].shape, x.shape)


def _extra_units(short: Shape, long: Shape) -> list[int] | None:
    """Returns the axes of size 1 that `long` has beyond `short`, or None if the shapes differ in another way."""
    extra: list[int] = []
    for axis, size in enumerate(long):
        matched = axis - len(extra)
        if matched == len(short) or not known_equal(size, short[matched]):
            extra.append(axis)
    is_match = len(long) - len(extra) == len(short) and all(known_equal(long[axis], 1) for axis in extra)
    return extra if is_match else None


def _reshaped(x: Any, shape: Shape) -> Any:
    """Returns `x` in that shape, by `squeeze` or `expand_dims` where possible, since other rules know those forms."""
    if (axes := _extra_units(shape, x.shape)) is not None:
        return lax.squeeze(x, axes)
    if (axes := _extra_units(x.shape, shape)) is not None:
        return lax.expand_dims(x, axes)
    return lax.reshape(x, shape)


@tidying_rule(
    lax.reshape_p,
    lax.squeeze_p,
    lax.broadcast_in_dim_p,
    family="reshapes",
    fires=(lambda x: x.reshape(12)[None].reshape(3, 4), "f32[3, 4]"),
    skips=(lambda x: x.reshape(4, 3).T.reshape(12), "f32[3, 4]"),
)
def merge_reshapes(x: Value) -> Any:
    """Merges two reshapes in a row, and drops one that keeps the shape."""
    (operand,) = x.inputs
    if _is_reshape(operand) and _is_reshape(x):
        return _reshaped(operand.inputs[0], x.shape)
    if same_shape(operand.shape, x.shape) and _is_reshape(x):
        return operand


@tidying_rule(
    lax.transpose_p,
    family="reshapes",
    fires=(lambda x: x.T.T, "f32[3, 4]"),
    skips=(lambda x: x.T, "f32[3, 3]"),
)
def merge_transposes(x: Value) -> Any:
    """Merges two transposes in a row, and drops one that moves no axis."""
    (operand,), order = x.inputs, list(indexing(x).places())
    if operand.primitive is lax.transpose_p:
        inner = list(indexing(operand).places())
        return lax.transpose(operand.inputs[0], [inner[axis] for axis in order])
    if order == sorted(order):
        return operand


@rule(
    lax.reduce_sum_p,
    family="reshapes",
    numerics="real",
    gain="none",
    fires=(lambda x: x.sum(1), "f32[3, 1]"),
    skips=(lambda x: x.sum(0), "f32[3, 1]"),
)
def drop_sum_of_one(total: Value) -> Any:
    """Replaces a sum over axes of size 1 by a reshape. Gradients of broadcasts have many such sums."""
    (x,) = total.inputs
    if all(known_equal(x.shape[axis], 1) for axis in total.axes):
        return lax.reshape(x, total.shape)
