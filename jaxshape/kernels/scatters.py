"""Scatters that add many terms as accurately as a matrix product or a reduction does.

XLA's scatter adds the terms of one place in a row, so its error grows with their number. These add them in runs.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

RUN = 256  # terms that are added in a row


def sums_by_place(places: Array, updates: Array, length: Any, batch: int = 0) -> Array:
    """For each of `length` places, the sum of its updates. An update whose place is `length` is dropped.

    The first `batch` axes of both arrays are a batch. The other axes of `places` list the updates.
    """
    count = math.prod(places.shape[batch:])
    is_long = type(count) is not int or count > 2 * RUN
    if updates.dtype.kind in "iu" or not is_long:
        return _scattered(places, updates, length, batch)
    updates = updates.reshape(*places.shape[:batch], count, *updates.shape[places.ndim :])
    places = places.reshape(*places.shape[:batch], count)
    if type(length) is int and length <= RUN:
        return _with_a_table_for_each_run(places, updates, length, batch)
    crowds = _scattered(places, jnp.ones(places.shape, np.int32), length, batch)
    plain = lambda places, updates: _scattered(places, updates, length, batch)
    in_runs = lambda places, updates: plain(places, _merged_within_runs(places, updates, batch))
    return lax.cond(crowds.max() > 2 * RUN, in_runs, plain, places, updates)


def _scattered(places: Array, updates: Array, length: Any, batch: int) -> Array:
    leading = tuple(range(batch))
    numbers = lax.ScatterDimensionNumbers(tuple(range(places.ndim, updates.ndim)), (batch,), (batch,), leading, leading)
    zeros = jnp.zeros((*places.shape[:batch], length, *updates.shape[places.ndim :]), updates.dtype)
    return lax.scatter_add(zeros, places[..., None], updates, numbers, mode="drop")


def _run_of_each(count: Any) -> Array:
    return lax.div(lax.iota(np.int32, count), np.int32(RUN))


def _with_a_table_for_each_run(places: Array, updates: Array, length: int, batch: int) -> Array:
    runs = (places.shape[-1] + RUN - 1) // RUN
    in_own_table = jnp.where(places < length, places + _run_of_each(places.shape[-1]) * length, -1)
    tables = _scattered(in_own_table, updates, runs * length, batch)
    return lax.reduce_sum(tables.reshape(*tables.shape[:batch], runs, length, *tables.shape[batch + 1 :]), [batch])


def _merged_within_runs(places: Array, updates: Array, batch: int) -> Array:
    """In each run, the first update of a place becomes the sum of all of them, and the others become zero."""
    count = places.shape[-1]
    starts = _run_of_each(count) * RUN
    in_run = jnp.take(places, jnp.minimum(starts[::RUN, None] + lax.iota(np.int32, RUN), count - 1), -1, mode="clip")
    is_same = in_run[..., :, None] == in_run[..., None, :]
    first = jnp.where(is_same, lax.iota(np.int32, RUN), np.int32(RUN)).min(-1)
    first = jnp.take(first.reshape(*places.shape[:-1], -1), lax.iota(np.int32, count), -1, mode="clip")
    return _scattered(starts + first, updates, count, batch)
