"""In a loop, work on a whole buffer shrinks to the entries that change."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxshape.analysis.constants import uniform_value
from jaxshape.analysis.sizes import is_static
from jaxshape.ir.graph import input_p
from jaxshape.ir.properties import is_broadcast
from jaxshape.passes.in_place import windows
from jaxshape.passes.in_place.windows import SCATTERS, all_of, is_write, read, write
from jaxshape.passes.loops.loop import is_in_loop
from jaxshape.rewrite.rule import rule
from jaxshape.rewrite.values import Value

_COMBINERS = {
    "scatter-add": lax.add,
    "scatter-sub": lax.sub,
    "scatter-mul": lax.mul,
    "scatter-min": lax.min,
    "scatter-max": lax.max,
}


def _stepping(step: Any) -> Any:
    return lambda buffer, at: lax.scan(lambda b, i: (step(b, i), None), buffer, at)[0]


def _shared_index(indices: Any) -> list[Any] | None:
    """The parts of the index vector, if all the vectors in `indices` are one."""
    if indices.primitive is lax.concatenate_p and indices.dimension == indices.ndim - 1:
        parts = [_shared_index(part) for part in indices.inputs]
        return None if None in parts else [index for part in parts for index in part or ()]
    length = indices.shape[-1]
    if is_broadcast(indices) and indices.inputs[0].size == 1:
        return [indices.inputs[0].reshape(())] * length
    if is_broadcast(indices) and indices.inputs[0].ndim == 1 and indices.broadcast_dimensions[0] == indices.ndim - 1:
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
    numerics="exact",
    gain="none",
    platforms=["cpu"],
    fires=(_stepping(lambda b, i: b.at[i].mul(2)), "f32[6, 3]", "i32[4]"),
    skips=(_stepping(lambda b, i: b.at[i].mul(2)), "f32[6, 3]", "i32[4, 2]"),
)
def write_single_window(x: Value) -> Any:
    """A scatter at one place is a dynamic update, which XLA can fuse and compile into its loop."""
    combine = _COMBINERS.get(x.primitive.name)
    if not _is_simple(x) or (x.dtype == bool if combine else x.update_jaxpr is not None):
        return None
    (buffer, _, updates), numbers = x.inputs, x.dimension_numbers
    batching = dict(zip(numbers.scatter_indices_batching_dims, numbers.operand_batching_dims, strict=True))
    sizes = windows.scattered_window(numbers, buffer.ndim, updates.shape)
    if window := _one_window(x, numbers.scatter_dims_to_operand_dims, batching, sizes):
        order = _buffer_order(numbers.update_window_dims, numbers.inserted_window_dims, batching, updates.ndim)
        old, new = read(buffer, window[0], sizes), updates.transpose(np.argsort(order)).reshape(sizes)
        return write(buffer, jnp.where(window[1], combine(old, new) if combine else new, old), window[0])


@rule(
    lax.gather_p,
    numerics="exact",
    gain="none",
    platforms=["cpu"],
    fires=(_stepping(lambda b, i: b * b.at[i].get(mode="fill", fill_value=1)), "f32[6, 3]", "i32[4]"),
    skips=(_stepping(lambda b, i: b * b[i].sum(0)), "f32[6, 3]", "i32[4, 2]"),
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
        return jnp.where(window[1], values, np.array(x.fill_value, x.dtype)) if is_filled else values


def _masked(change: Any, buffer: Any, mask: Any, is_kept: bool) -> Any:
    """A write on `buffer` that happens only where `mask` equals `is_kept`, or None."""
    if change.primitive is lax.dynamic_update_slice_p:
        _, update, *starts = change.inputs
        wanted = read(mask, starts, update.shape) if mask.ndim else mask
        cases = read(buffer, starts, update.shape), update
        return write(buffer, lax.select_n(wanted, *cases[:: 1 if is_kept else -1]), starts)
    numbers, indices = change.dimension_numbers, windows.droppable_indices(change)
    axes = dict(zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims, strict=True))
    source, spanned = (mask.inputs[0], mask.broadcast_dimensions) if is_broadcast(mask) else (mask, range(mask.ndim))
    varying = [axis for axis, size in zip(spanned, source.shape, strict=True) if size != 1]
    if not set(varying) <= set(axes):
        return None
    places = [axes[axis] for axis in varying]
    wanted = source.reshape([size for size in source.shape if size != 1]).transpose(np.argsort(places))
    wanted = lax.broadcast_in_dim(wanted == is_kept, indices.shape, sorted(places))
    return windows.scatter_dropping(change, buffer, jnp.where(wanted, indices, -1), change.inputs[2])


@rule(
    lax.select_n_p,
    numerics="exact",
    fires=(_stepping(lambda b, i: jnp.where(i > 2, b.at[i].set(1), b)), "f32[64, 8]", "i32[4]"),
    skips=(_stepping(lambda b, i: jnp.where(i > 2, b.at[i].set(1), -b)), "f32[64, 8]", "i32[4]"),
)
def select_written_entry(x: Value) -> Any:
    """To choose between a buffer and that buffer with an entry written is to choose what to write."""
    mask, *cases = x.inputs
    if len(cases) != 2 or not is_in_loop(x):
        return None
    for is_kept, (old, new) in ((True, cases), (False, cases[::-1])):
        if chain := windows.writes_between(old, new):
            if mask.dtype != bool:  # the index of a batched `cond`
                source = mask.inputs[0] != 0 if is_broadcast(mask) else None
                mask = mask != 0 if source is None else x.view(x.node_of(mask.primitive.bind(source, **mask.params)))
            for change in chain:
                if (old := _masked(change, old, mask, is_kept)) is None:
                    return "the choice differs between the entries that one index writes"
            return old


def _marked_row(mask: Value) -> tuple[int, Value] | None:
    """The axis and the index, if a mask is `arange(n) == index` along one axis."""
    axes = list(range(mask.ndim))
    while is_broadcast(mask):
        mask, axes = mask.inputs[0], [axes[axis] for axis in mask.broadcast_dimensions]
    for positions, index in itertools.permutations(mask.inputs) if mask.primitive is lax.eq_p else ():
        spanned = axes
        while is_broadcast(positions):
            positions, spanned = positions.inputs[0], [spanned[axis] for axis in positions.broadcast_dimensions]
        index = index.inputs[0] if is_broadcast(index) else index
        is_range = positions.primitive is lax.iota_p and positions.shape[positions.dimension] > 1
        if is_range and index.size == 1 and index.dtype in (np.int32, np.int64):
            return spanned[positions.dimension], index.reshape(())
    return None


@rule(
    lax.select_n_p,
    numerics="exact",
    fires=(_stepping(lambda b, i: jnp.where(jnp.arange(64)[:, None] == i, 1, b)), "f32[64, 32]", "i32[4]"),
    skips=(_stepping(lambda b, i: jnp.where(jnp.arange(64)[:, None] <= i, 1, b)), "f32[64, 32]", "i32[4]"),
)
def write_marked_row(x: Value) -> Any:
    """To choose new values where `arange(n) == i`, and a carried buffer elsewhere, is to write its row i."""
    mask, *cases = x.inputs
    if len(cases) != 2 or cases[0].primitive is not input_p or not _is_simple(x) or not (row := _marked_row(mask)):
        return None
    (buffer, new), (axis, index) = cases, row
    is_large = x.size * x.dtype.itemsize >= 4 * windows.MIN_BUFFER_BYTES and x.shape[axis] >= 4 * windows.MIN_WINDOWS
    if is_large and buffer.uses == 1:
        old, new = (lax.dynamic_slice_in_dim(y, index, 1, axis, allow_negative_indices=False) for y in (buffer, new))
        update = jnp.where((index >= 0) & (index < x.shape[axis]), new, old)
        return lax.dynamic_update_slice_in_dim(buffer, update, index, axis, allow_negative_indices=False)


def _sparse_terms(x: Any, depth: int = 8) -> list[Any]:
    """The writes into zeros that `x` is the sum of. None at all if it has other terms."""
    if x.primitive is lax.add_p and depth:
        left, right = (_sparse_terms(term, depth - 1) for term in x.inputs)
        return left + right if left and right else []
    is_additive = x.primitive in (lax.dynamic_update_slice_p, lax.scatter_add_p)
    return [x] if is_additive and is_write(x) and uniform_value(x.inputs[0]) == 0 else []


def _row_gradient(rows: Any) -> Any:
    total = lambda table, at: lax.scan(lambda s, i: (jnp.sin(s + rows(table, i)), None), table[0], at)[0].sum()
    return jax.grad(total)


@rule(
    lax.add_p,
    stage=("first", "main"),
    fires=(_row_gradient(lambda table, i: table[i]), "f32[64, 8]", "i32[4]"),
    skips=(_row_gradient(lambda table, i: table.sum(0)), "f32[64, 8]", "i32[4]"),
)
def add_written_entry(x: Value) -> Any:
    """To add zeros with an entry written, as the derivative of a read does, is to add to that entry."""
    if not is_in_loop(x) or x.inputs[0].shape != x.inputs[1].shape:
        return None
    left, right = map(_sparse_terms, x.inputs)
    if bool(left) == bool(right):
        return None
    total = x.inputs[bool(left)]
    for term in left or right:
        if term.primitive is lax.scatter_add_p:
            total = lax.scatter_add_p.bind(total, *term.inputs[1:], **term.params)
        else:
            _, update, *starts = term.inputs
            total = write(total, read(total, starts, update.shape) + update, starts)
    return total
