"""Sums the updates that scatters make to one place, so that the place is scaled and added to once, as written."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxshape.analysis.progressions import run_of
from jaxshape.backends.kernels.scatters import first_with_same_place, sums_at
from jaxshape.ir.properties import other_axes, scattered_window
from jaxshape.rules.in_place.windows import droppable_indices

# A scatter's indices, its updates, and the parameters with which it is bound.
Scatter = tuple[Any, Any, dict[str, Any]]


def has_distinct_places(scatter: Any) -> bool:
    """Whether the graph shows that no entry gets two updates."""
    indices, numbers = scatter.inputs[1], scatter.dimension_numbers
    batch = numbers.scatter_indices_batching_dims
    listing = {axis for axis, size in enumerate(indices.shape[:-1]) if size > 1 and axis not in batch}
    for column, axis in enumerate(numbers.scatter_dims_to_operand_dims):
        if (run := run_of(indices.node, column, scatter.shape[axis])) and abs(run[1]) >= _window(scatter)[axis]:
            listing.discard(run[2])
    return scatter.unique_indices or not listing


def can_merge(scatters: Sequence[Any]) -> bool:
    """Whether any two of their windows are the same or apart, and an int32 can number them."""
    first = scatters[0]
    is_alike = lambda x: (_picked_axes(x), _window(x)) == (_picked_axes(first), _window(first))
    if not all(x.primitive is lax.scatter_add_p and is_alike(x) for x in scatters):
        return False
    return all(_window(first)[axis] == 1 for axis in _picked_axes(first)) and _length(first) < 2**31 - 1


def merged(scatters: Sequence[Any], combine: Callable[[list[Any]], Any]) -> list[Scatter]:
    """The scatters with one update for each place: `combine` of the sums that each of them has there.

    The first update of a place takes it. The others get indices out of bounds.
    """
    places, rows = list(map(_places, scatters)), list(map(_rows, scatters))
    firsts = first_with_same_place(jnp.concatenate(places), _length(scatters[0]))
    spans = list(itertools.pairwise(itertools.accumulate(map(len, places), initial=0)))
    totals = combine([sums_at(firsts[a:b], x, len(firsts)) for x, (a, b) in zip(rows, spans, strict=True)])
    numbers, results = lax.iota(np.int32, len(firsts)), []
    for scatter, (a, b) in zip(scatters, spans, strict=True):
        indices, order = droppable_indices(scatter), _listing_first(scatter)
        is_first, outside = (x[a:b].reshape(*indices.shape[:-1], 1) for x in (firsts == numbers, -1 - numbers))
        updates = totals[a:b].reshape([scatter.inputs[2].shape[axis] for axis in order]).transpose(np.argsort(order))
        changed = {"mode": lax.GatherScatterMode.FILL_OR_DROP, "indices_are_sorted": False, "unique_indices": True}
        results.append((jnp.where(is_first, indices, outside.astype(indices.dtype)), updates, changed))
    return results


def _window(scatter: Any) -> list[int]:
    return list(scattered_window(scatter.dimension_numbers, scatter.ndim, scatter.inputs[2].shape))


def _picked_axes(scatter: Any) -> list[int]:
    numbers = scatter.dimension_numbers
    return sorted((*numbers.scatter_dims_to_operand_dims, *numbers.operand_batching_dims))


def _length(scatter: Any) -> int:
    return math.prod(scatter.shape[axis] for axis in _picked_axes(scatter))


def _places(scatter: Any) -> Any:
    """The number of each update's window. It is `_length` for one that is dropped."""
    indices, numbers = droppable_indices(scatter), scatter.dimension_numbers
    starts = {axis: indices[..., column] for column, axis in enumerate(numbers.scatter_dims_to_operand_dims)}
    for axis, listed in zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims, strict=True):
        starts[axis] = lax.broadcasted_iota(np.int32, indices.shape[:-1], listed)
    place, is_inside = np.int32(0), np.True_
    for axis, start in sorted(starts.items()):
        place = place * np.int32(scatter.shape[axis]) + start.astype(np.int32)
        is_inside = is_inside & (start >= 0) & (start < scatter.shape[axis])
    return jnp.where(is_inside, place, np.int32(_length(scatter))).ravel()


def _listing_first(scatter: Any) -> list[int]:
    """The axes of the updates: those that list them, and then those of a window."""
    window = scatter.dimension_numbers.update_window_dims
    return [*other_axes(scatter.inputs[2].ndim, window), *window]


def _rows(scatter: Any) -> Any:
    window = [size for size in _window(scatter) if size > 1]
    return scatter.inputs[2].transpose(_listing_first(scatter)).reshape(-1, *window)
