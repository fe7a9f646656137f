"""Broadcasts merge, and move behind the work that reads them, where they are copies of a smaller result."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxshape.analysis.sizes import known_equal, known_nonempty, same_shape, size_as
from jaxshape.analysis.structure import product_places
from jaxshape.ir.properties import ELEMENTWISE, REDUCTIONS, is_broadcast, other_axes
from jaxshape.rewrite.rule import rule
from jaxshape.rewrite.values import Value
from jaxshape.rules.tidy.reshapes import is_reshape

_IDEMPOTENT = (lax.reduce_max_p, lax.reduce_min_p, lax.reduce_and_p, lax.reduce_or_p)


def _is_copying(x: Any) -> bool:
    """Whether a value is a broadcast that does more than add axes of size 1."""
    return is_broadcast(x) and not known_equal(x.size, x.inputs[0].size)


def _varying_axes(x: Any) -> list[int]:
    """The axes along which `x` is not known to be copies of one slice."""
    axes, source = (x.broadcast_dimensions, x.inputs[0]) if is_broadcast(x) else (range(x.ndim), x)
    return [axis for axis, size in zip(axes, source.shape, strict=True) if not known_equal(size, 1)]


def _essence(x: Value) -> Any:
    """One of the copies: `x` with its varying axes alone."""
    source = x.inputs[0] if is_broadcast(x) else x
    return lax.squeeze(source, [axis for axis, size in enumerate(source.shape) if known_equal(size, 1)])


@rule(
    lax.broadcast_in_dim_p,
    family="broadcasts",
    numerics="exact",
    gain="none",
    fires=(lambda x: jnp.broadcast_to(x[:, None], (2, 3, 4)), "f32[3]"),
    skips=(lambda x: jnp.broadcast_to(x, (5, 10)), "f32[1, 10]"),
)
def merge_broadcasts(outer: Value) -> Any:
    """A broadcast of a broadcast is one. It is none only if each axis maps to itself, at provably the same size."""
    (inner,) = outer.inputs
    if same_shape(inner.shape, outer.shape):
        return inner
    if is_broadcast(inner):
        axes = [outer.broadcast_dimensions[axis] for axis in inner.broadcast_dimensions]
        return lax.broadcast_in_dim(inner.inputs[0], outer.shape, axes)


@rule(
    ELEMENTWISE,
    family="broadcasts",
    numerics="exact",
    gain="none",
    fires=(lambda x: jnp.exp(jnp.broadcast_to(x, (5, 3))), "f32[3]"),
    skips=(lambda x, y: jnp.broadcast_to(x, (5, 3)) * y[:, None], "f32[3]", "f32[5]"),
)
def compute_before_broadcast(x: Value) -> Any:
    """f(copies of a, copies of b) = copies of f(a, b), along the axes where every operand is copies."""
    kept = sorted({axis for operand in x.node.inputs for axis in _varying_axes(operand)})
    if all(axis in kept or known_equal(size, 1) for axis, size in enumerate(x.shape)):
        return None

    def shrunk(operand: Value) -> Any:
        axes = _varying_axes(operand)
        shape = [x.shape[axis] if axis in axes else 1 for axis in kept]
        essence = _essence(operand)
        return lax.broadcast_in_dim(essence, shape, [kept.index(axis) for axis in axes]) if axes else essence

    small = list(map(shrunk, x.inputs))
    if x.primitive in (lax.select_n_p, lax.clamp_p):  # they do not broadcast their operands
        small = [jnp.broadcast_to(operand, [x.shape[axis] for axis in kept]) for operand in small]
    return lax.broadcast_in_dim(x.primitive.bind(*small, **x.params), x.shape, kept)


@rule(
    lax.dot_general_p,
    family="broadcasts",
    numerics="real",
    gain="estimated",
    fires=(lambda x, w: jnp.broadcast_to(x, (64, 32)) @ w, "f32[32]", "f32[32, 32]"),
    skips=(lambda x, w: jnp.broadcast_to(x[:, None], (64, 32)) @ w, "f32[64]", "f32[32, 32]"),
)
def multiply_before_broadcast(product: Value) -> Any:
    """Equal rows of a factor give equal rows of the product, so one of them is multiplied."""
    operands = product.inputs
    for side, x in enumerate(operands):
        batch = product.dimension_numbers[1][side]
        copied = set(product_places(product.node, side)).difference(batch, _varying_axes(x))
        if _is_copying(x) and copied and known_nonempty(x.shape):
            shape = [1 if axis in copied else size for axis, size in enumerate(x.shape)]
            operands[side] = lax.broadcast_in_dim(_essence(x), shape, _varying_axes(x))
    if not all(same_shape(new.shape, old.shape) for new, old in zip(operands, product.inputs, strict=True)):
        return jnp.broadcast_to(lax.dot_general_p.bind(*operands, **product.params), product.shape)


def _reduce_essence(x: Value) -> tuple[Any, list[int]]:
    """The reduction `x` of one copy of its operand, and the axes of `x` along which that varies."""
    varying = _varying_axes(x.inputs[0])
    axes = tuple(varying.index(axis) for axis in x.axes if axis in varying)
    essence = _essence(x.inputs[0])
    remaining = other_axes(x.inputs[0].ndim, x.axes)
    reduced = x.primitive.bind(essence, **{**x.params, "axes": axes}) if axes else essence
    return reduced, [remaining.index(axis) for axis in varying if axis in remaining]


def _reduced_copies(x: Value) -> Sequence[Any]:
    """The sizes of the axes along which the reduction `x` meets copies."""
    (operand,) = x.inputs
    return [operand.shape[axis] for axis in x.axes if axis not in _varying_axes(operand)]


@rule(
    REDUCTIONS,
    family="broadcasts",
    numerics="exact",
    fires=(lambda x: jnp.broadcast_to(x, (5, 3)).max(), "f32[3]"),
    skips=(lambda x: jnp.broadcast_to(x, (5, 3)).prod(0), "f32[3]"),
)
def reduce_before_broadcast(x: Value) -> Any:
    """Copies are reduced once. Their maximum is any one of them, provided that there is one."""
    if not _is_copying(x.inputs[0]):
        return None
    copies = _reduced_copies(x)
    if not copies or (x.primitive in _IDEMPOTENT and known_nonempty(copies)):
        reduced, axes = _reduce_essence(x)
        return lax.broadcast_in_dim(reduced, x.shape, axes)


@rule(
    lax.reduce_sum_p,
    family="broadcasts",
    numerics="real",
    fires=(lambda x: jnp.broadcast_to(x, (5, 3)).sum(0), "f32[3]"),
    skips=(lambda x: x[None].sum(1), "f32[3]"),
)
def multiply_for_sum_of_copies(x: Value) -> Any:
    """a + a + ... + a = n a, unless n may be 0: an empty sum of NaNs is 0."""
    if not _is_copying(x.inputs[0]) or not known_nonempty(copies := _reduced_copies(x)):
        return None
    if jnp.issubdtype(x.dtype, jnp.complexfloating) or x.dtype.itemsize < 4:
        return None  # the count may not fit a narrow type, and a complex product mixes infinities into NaN
    reduced, axes = _reduce_essence(x)
    return lax.broadcast_in_dim(reduced * size_as(x.dtype, math.prod(copies)), x.shape, axes)


@rule(
    lax.transpose_p,
    family="broadcasts",
    numerics="exact",
    gain="none",
    fires=(lambda x: jnp.broadcast_to(x, (5, 3)).T, "f32[3]"),
    skips=(lambda x: x.T, "f32[5, 3]"),
)
def transpose_before_broadcast(x: Value) -> Any:
    """Only the axes that the source has need to be transposed."""
    (operand,) = x.inputs
    if is_broadcast(operand):
        targets = [x.permutation.index(axis) for axis in operand.broadcast_dimensions]
        order = sorted(range(len(targets)), key=targets.__getitem__)
        return lax.broadcast_in_dim(lax.transpose(operand.inputs[0], order), x.shape, sorted(targets))


@rule(
    lax.slice_p,
    family="broadcasts",
    numerics="exact",
    gain="none",
    fires=(lambda x: jnp.broadcast_to(x, (5, 3))[1:4, :2], "f32[3]"),
    skips=(lambda x: x[1:4], "f32[5, 3]"),
)
def slice_before_broadcast(x: Value) -> Any:
    """A slice of copies is copies of a slice."""
    if _is_copying(operand := x.inputs[0]):
        axes = _varying_axes(operand)
        bounds = (x.start_indices, x.limit_indices, x.strides or (1,) * x.ndim)
        part = lax.slice(_essence(operand), *([each[axis] for axis in axes] for each in bounds))
        return lax.broadcast_in_dim(part, x.shape, axes)


@rule(
    lax.reshape_p,
    lax.squeeze_p,
    family="broadcasts",
    numerics="exact",
    gain="none",
    fires=(lambda x: jnp.broadcast_to(x, (6, 4)).reshape(2, 3, 4), "f32[4]"),
    skips=(lambda x: jnp.broadcast_to(x, (6, 4)).reshape(24), "f32[4]"),
)
def reshape_into_broadcast(x: Value) -> Any:
    """A reshape that regroups only the axes of the copies is a broadcast to the new shape."""
    (operand,) = x.inputs
    if not _is_copying(operand) or not is_reshape(x) or not known_nonempty(x.shape):
        return None
    place = lambda shape, axis: (math.prod(shape[:axis]), shape[axis])
    places = [place(x.shape, axis) for axis in range(x.ndim)]
    wanted = [place(operand.shape, axis) for axis in _varying_axes(operand)]
    if all(each in places for each in wanted):
        return lax.broadcast_in_dim(_essence(operand), x.shape, [places.index(each) for each in wanted])
