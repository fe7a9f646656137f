"""Slices, gathers, scatters and one-hot comparisons, as products with selectors."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxshape.analysis.constants import uniform_value
from jaxshape.analysis.masks import one_hots
from jaxshape.analysis.progressions import progression, run_of
from jaxshape.analysis.sizes import Size, is_static, known_equal
from jaxshape.ir.graph import Node
from jaxshape.rules.products.terms import Axis, Derived, Draft, Selector, Sum, Term, View

_FILL_OR_DROP = lax.GatherScatterMode.FILL_OR_DROP


def comparison(node: Node, draft: Draft) -> Term | None:
    """`places == iota` is a one-hot matrix, and `iota == iota` an identity."""
    if (found := next(one_hots(node), None)) is None:
        return None
    places, axis, varying = found
    run, length = progression(places), node.shape[axis]
    if run is None or run.axis is None:
        first = tuple(slice(None) if at in varying else 0 for at in range(places.ndim))
        selector = _lookup((places,), _part_of(places, first), length, may_miss=True)
    elif (run.start, sum(run.steps)) == (0, 1) and known_equal(node.shape[run.axis], length):
        axes = [None if at == axis else draft.index(size) for at, size in enumerate(node.shape)]
        axes[axis] = axes[run.axis]
        return draft.term(axes)
    else:
        start, step, count = run.start, sum(run.steps), node.shape[run.axis]
        selector = _lookup((), lambda _: start + step * lax.iota(np.int32, count), length, may_miss=True)
        if step == 1 and is_static((count, length)) and -count < start < length:
            selector = replace(selector, stride=1, start=start)  # a shifted identity
    axes = draft.axes(node.shape)
    draft.add(selector, [*(axes[at] for at in varying), axes[axis]])
    return draft.term(axes)


def _clamp(index: Any, last: Size) -> Any:
    """In the index's own type first, where a conversion could wrap around."""
    last = min(last, np.iinfo(index.dtype).max) if is_static(last) else last
    return lax.clamp(jnp.zeros((), index.dtype), index, jnp.asarray(last, index.dtype)).astype(np.int32)


def _is_within(index: Any, length: Size) -> Any:
    return _clamp(index, length - 1).astype(index.dtype) == index


def _part_of(node: Node, part: Any) -> Callable[[View], Any]:
    return lambda view: view(node)[part]


def _lookup(nodes: tuple[Node, ...], listed: Callable[[View], Any], length: Size, may_miss: bool) -> Selector:
    """Selects the `listed` places. One that is out of range selects nothing, or else the nearest."""

    def places(view: View) -> Any:
        index = listed(view)
        nearest = _clamp(index, length - 1)
        return jnp.where(_is_within(index, length), nearest, jnp.asarray(length, np.int32)) if may_miss else nearest

    return Selector(nodes, places, may_miss)


def window(draft: Draft, position: int | None, length: Size, start: Any, stride: int = 1) -> Axis:
    """The index of an axis of `length`, of which `position` counts every `stride`-th place from `start`."""
    count = 1 if position is None else draft.sizes[position]
    if known_equal(count, length):
        return position
    if start == 0 and known_equal(stride, count + 1) and known_equal(length, count * count):
        return position, position  # the diagonal of a flat matrix
    steps = lambda: lax.iota(np.int32, count) * stride
    if isinstance(start, Node):
        selector = Selector((start,), lambda view: _clamp(view(start), length - count) + steps(), stride=stride)
    else:
        selector = Selector((), lambda _: jnp.asarray(start, np.int32) + steps(), stride=stride, start=start)
    draft.add(selector, [position, index := draft.index(length)])
    return index


def static_slice(node: Node, draft: Draft) -> Term:
    return _sliced(node, draft, node.start_indices, node.strides or [1] * node.ndim)


def dynamic_slice(node: Node, draft: Draft) -> Term:
    return _sliced(node, draft, node.inputs[1:], [1] * node.ndim)


def _sliced(node: Node, draft: Draft, starts: Sequence[Any], strides: Sequence[Any]) -> Term:
    out, operand = draft.axes(node.shape), node.inputs[0]
    draft.add(operand, [window(draft, *each) for each in zip(out, operand.shape, starts, strides, strict=True)])
    return draft.term(out)


def reversal(node: Node, draft: Draft) -> Term:
    def source(axis: int, position: Axis) -> Axis:
        if axis not in node.dimensions or position is None:
            return position
        length = node.shape[axis]
        selector = Selector((), lambda _: lax.rev(lax.iota(np.int32, length), [0]), stride=-1, start=0)
        draft.add(selector, [position, index := draft.index(length)])
        return index

    out = draft.axes(node.shape)
    draft.add(node.inputs[0], [source(*each) for each in enumerate(out)])
    return draft.term(out)


def gather(node: Node, draft: Draft) -> Term | None:
    (table, indices), numbers = node.inputs, node.dimension_numbers
    batching = numbers.operand_batching_dims, numbers.start_indices_batching_dims
    indexing = _Indexing(numbers.offset_dims, numbers.collapsed_slice_dims, numbers.start_index_map, *batching)
    out = draft.axes(node.shape)
    if (axes := _table_axes(draft, table, indices, out, indexing, drops=False)) is None:
        return None
    draft.add(table, axes)
    lengths = [table.shape[axis] for axis in indexing.chosen]
    if node.mode == _FILL_OR_DROP and not all(run_of(indices, *each) for each in enumerate(lengths)):
        if not jnp.issubdtype(node.dtype, jnp.floating) or node.fill_value == node.fill_value:
            return None  # only NaN, the default, can fill by multiplication
        positions = [index for axis, index in enumerate(out) if axis not in indexing.windows]
        draft.add(Derived(indices, lambda x: _nan_if_outside(x, lengths)), positions)
    return draft.term(out)


def scatter_at_own_places(node: Node, draft: Draft) -> Term | None:
    """To set zeros is to add to them, if each position has a place of its own: `zeros.at[arange(n), i].set(1)`."""
    (table, indices, _), numbers = node.inputs, node.dimension_numbers
    runs = (run_of(indices, at, table.shape[axis]) for at, axis in enumerate(numbers.scatter_dims_to_operand_dims))
    apart = {*numbers.scatter_indices_batching_dims, *(run[2] for run in runs if run)}
    is_unique = all(axis in apart or known_equal(size, 1) for axis, size in enumerate(indices.shape[:-1]))
    is_set = node.update_jaxpr is None  # `.at[].apply` is this primitive too
    return _scattered(node, draft) if is_set and is_unique and uniform_value(table) == 0 else None


def scatter_add(node: Node, draft: Draft) -> Term | None:
    """Into zeros, as the gradient of a gather does; or the sum of that and the table, as with jitter on a diagonal."""
    table = node.inputs[0]
    if uniform_value(table) == 0:
        return _scattered(node, draft)
    if (added := _scattered(node, Draft(node.dtype))) is None:
        return None
    whole = Draft(node.dtype)
    whole.add(table, axes := whole.axes(table.shape))
    draft.add(Sum((whole.term(axes), added), (1, 1), is_distributable=False), axes := draft.axes(node.shape))
    return draft.term(axes)


def _scattered(node: Node, draft: Draft) -> Term | None:
    (table, indices, updates), numbers = node.inputs, node.dimension_numbers
    batching = numbers.operand_batching_dims, numbers.scatter_indices_batching_dims
    chosen = numbers.scatter_dims_to_operand_dims
    indexing = _Indexing(numbers.update_window_dims, numbers.inserted_window_dims, chosen, *batching)
    draft.add(updates, axes := draft.axes(updates.shape))
    out = _table_axes(draft, table, indices, axes, indexing, drops=node.mode != lax.GatherScatterMode.CLIP)
    return None if out is None else draft.term(out, lax.Precision.HIGHEST)


class _Indexing(NamedTuple):
    """The dimension numbers that gathers and scatters have in common."""

    windows: Sequence[int]  # the axes of the picked values that run along the table
    collapsed: Sequence[int]
    chosen: Sequence[int]  # the axis of the table for each column of the indices
    table_batch: Sequence[int]
    indices_batch: Sequence[int]


def _table_axes(
    draft: Draft, table: Node, indices: Node, picked: Sequence[Axis], indexing: _Indexing, drops: bool
) -> list[Axis] | None:
    """Adds the selectors between a table and the values `picked` from it, if those are single places or whole axes."""
    positions = [index for axis, index in enumerate(picked) if axis not in indexing.windows]
    axes = {axis: positions[at] for axis, at in zip(indexing.table_batch, indexing.indices_batch, strict=True)}
    along = [axis for axis in range(table.ndim) if axis not in (*indexing.collapsed, *axes)]
    for axis, place in zip(along, indexing.windows, strict=True):
        axes[axis] = index = picked[place]
        wanted = 1 if axis in indexing.chosen else table.shape[axis]
        if not known_equal(1 if index is None else draft.sizes[index], wanted):
            return None
    for column, axis in enumerate(indexing.chosen):
        length = table.shape[axis]
        if run := run_of(indices, column, length):
            start, stride, at = run
            axes[axis] = window(draft, None if at is None else positions[at], length, start, stride)
        elif known_equal(length, 1):
            return None
        else:
            axes[axis] = draft.index(length)
            draft.add(_lookup((indices,), _part_of(indices, (..., column)), length, drops), [*positions, axes[axis]])
    return None if len(axes) < table.ndim else [axes[axis] for axis in range(table.ndim)]


def _nan_if_outside(indices: Any, lengths: Sequence[Size]) -> Any:
    within = jnp.stack([_is_within(indices[..., column], length) for column, length in enumerate(lengths)])
    return jnp.where(within.all(0), np.float32(1), np.float32("nan"))
