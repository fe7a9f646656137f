"""In a loop, a gather or a scatter at one place is a dynamic slice or update."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxshape.analysis.sizes import is_static
from jaxshape.ir.properties import COMBINERS, SCATTERS, is_broadcast, scattered_window
from jaxshape.rewrite.rule import rule
from jaxshape.rewrite.values import Value
from jaxshape.rules.in_place.writes import all_of, read, stepping, write
from jaxshape.rules.loops.loop import is_in_loop


def _shared_index(indices: Any) -> list[Any] | None:
    """The parts of the index vector, if all the vectors in `indices` are one."""
    if indices.primitive is lax.concatenate_p and indices.dimension == indices.ndim - 1:
        parts = [_shared_index(part) for part in indices.inputs]
        return None if None in parts else [index for part in parts for index in part or ()]
    length = indices.shape[-1]
    if is_broadcast(indices) and indices.inputs[0].size == 1:
        return [indices.inputs[0].reshape(())] * length
    if is_broadcast(indices) and tuple(indices.broadcast_dimensions) == (indices.ndim - 1,):
        return _shared_index(indices.inputs[0])
    if indices.size == length:
        return [lax.index_in_dim(indices.ravel(), i, keepdims=False) for i in range(length)]
    return None


def _one_window(
    x: Value, indexed: Sequence[int], batching: dict[int, int], sizes: list[int]
) -> tuple[list[Any], Any] | None:
    """The corner of the one window that a gather or a scatter reaches, and whether it counts as inside.

    `batching` maps axes of the indices to those of the buffer, and the window grows to span them.
    """
    buffer, indices = x.inputs[:2]
    is_single = all(size == 1 or axis in batching for axis, size in enumerate(indices.shape[:-1]))
    if not is_single or indices.dtype not in (np.int32, np.int64) or not (index := _shared_index(indices)):
        return None
    for axis in batching.values():
        sizes[axis] = buffer.shape[axis]
    corner = dict(zip(indexed, index, strict=True))
    checks = [check for axis, i in corner.items() for check in (i >= 0, i <= buffer.shape[axis] - sizes[axis])]
    is_inside = True if x.mode == lax.GatherScatterMode.CLIP else all_of(checks)
    return [corner.get(axis, np.zeros((), indices.dtype)) for axis in range(buffer.ndim)], is_inside


def _buffer_order(window_dims: Sequence[int], unit: Sequence[int], batching: dict[int, int], rank: int) -> list[float]:
    """For each axis of the updates or of the gathered values, the axis of the buffer. -1 for spare ones of size 1."""
    spanned = (axis for axis in range(rank + len(unit) + len(batching)) if axis not in (*unit, *batching.values()))
    others = (batching.get(axis, -1) for axis in range(rank))
    return [next(spanned if axis in window_dims else others) for axis in range(rank)]


def _is_simple(x: Value) -> bool:
    is_known = all(is_static(operand.shape) and operand.size for operand in (x, *x.inputs))
    return is_known and isinstance(x.dtype, np.dtype) and is_in_loop(x)


@rule(
    SCATTERS,
    family="in_place",
    numerics="exact",
    gain="none",
    platforms=["cpu"],
    fires=(stepping(lambda b, i: b.at[i].mul(2)), "f32[6, 3]", "i32[4]"),
    skips=(stepping(lambda b, i: b.at[i].mul(2)), "f32[6, 3]", "i32[4, 2]"),
)
def write_single_window(x: Value) -> Any:
    """A scatter at one place is a dynamic update, which XLA can fuse and compile into its loop."""
    combine = COMBINERS.get(x.primitive.name)
    if not _is_simple(x) or (not combine and x.update_jaxpr is not None):
        return None
    (buffer, _, updates), numbers = x.inputs, x.dimension_numbers
    batching = dict(zip(numbers.scatter_indices_batching_dims, numbers.operand_batching_dims, strict=True))
    sizes = scattered_window(numbers, buffer.ndim, updates.shape)
    if window := _one_window(x, numbers.scatter_dims_to_operand_dims, batching, sizes):
        order = _buffer_order(numbers.update_window_dims, numbers.inserted_window_dims, batching, updates.ndim)
        old, new = read(buffer, window[0], sizes), updates.transpose(np.argsort(order)).reshape(sizes)
        return write(buffer, jnp.where(window[1], combine(old, new) if combine else new, old), window[0])


@rule(
    lax.gather_p,
    family="in_place",
    numerics="exact",
    gain="none",
    platforms=["cpu"],
    fires=(stepping(lambda b, i: b * b.at[i].get(mode="fill", fill_value=1)), "f32[6, 3]", "i32[4]"),
    skips=(stepping(lambda b, i: b * b[i].sum(0)), "f32[6, 3]", "i32[4, 2]"),
)
def read_single_window(x: Value) -> Any:
    """A gather at one place is a dynamic slice."""
    if not _is_simple(x):
        return None
    numbers, sizes = x.dimension_numbers, list(x.slice_sizes)
    batching = dict(zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims, strict=True))
    if window := _one_window(x, numbers.start_index_map, batching, sizes):
        order = np.argsort(_buffer_order(numbers.offset_dims, numbers.collapsed_slice_dims, batching, x.ndim))
        values = read(x.inputs[0], window[0], sizes).reshape([x.shape[axis] for axis in order])
        values = values.transpose(np.argsort(order))
        is_filled = x.mode == lax.GatherScatterMode.FILL_OR_DROP
        return jnp.where(window[1], values, lax.full_like(values, x.fill_value)) if is_filled else values
