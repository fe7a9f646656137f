"""Stable sorts of a short axis as elementwise code, which is vectorized across the other axes."""

import itertools
from collections.abc import Iterator, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxshape.backends.kernels.keys import bit_key, from_bit_key, is_float, order_key


def by_ranking(keys: Sequence[Array], operands: Sequence[Array], axis: int, wanted: range) -> list[Array]:
    """Returns the `wanted` ranks of each operand.

    An entry's rank is found by counting the entries that go before it.
    """
    entries = list(zip(*(map(order_key, _entries(key, axis)) for key in keys), strict=True))
    ranks = [jnp.full_like(entries[0][0], i, np.int32) for i in range(len(entries))]
    for i, j in itertools.combinations(range(len(entries)), 2):
        swap = _goes_before(entries[j], entries[i]).astype(np.int32)
        ranks[i], ranks[j] = ranks[i] + swap, ranks[j] - swap
    places = lax.expand_dims(np.array(wanted, np.int32), [x for x in range(keys[0].ndim) if x != axis])
    return [_look_up(places, ranks, _entries(operand, axis)) for operand in operands]


def by_exchanges(x: Array, axis: int, wanted: range) -> Array:
    """Returns the `wanted` ranks of `x` by a sorting network of minima and maxima.

    XLA drops the part that they do not need.
    """
    values = _entries(x, axis)
    keys = [_distinct_key(value, i, len(values)) for i, value in enumerate(values)]
    ordered = list(keys)
    for i, j in _merge_exchanges(len(ordered)):
        ordered[i], ordered[j] = lax.min(ordered[i], ordered[j]), lax.max(ordered[i], ordered[j])
    if is_float(x.dtype):
        return jnp.concatenate([_look_up(ordered[rank], keys, values) for rank in wanted], axis)
    return from_bit_key(jnp.concatenate([ordered[rank] for rank in wanted], axis), x.dtype)


def _distinct_key(x: Array, place: int, length: int) -> Array:
    """Returns a key in which zeros and NaNs also hold their position, since a network is not stable.

    Other ties have equal bits.
    """
    key = bit_key(x)
    if not is_float(x.dtype):
        return key
    zero = bit_key(jnp.zeros((), x.dtype))
    key = jnp.where(x == 0, zero + place, jnp.where(key > zero, key + length, key))
    return jnp.where(x != x, jnp.iinfo(key.dtype).max - length + place, key)


def _merge_exchanges(length: int) -> Iterator[tuple[int, int]]:
    """Yields the pairs of positions that Batcher's odd-even merge sort compares."""
    for level in range((length - 1).bit_length()):
        run = 1 << level
        for gap in (run >> step for step in range(level + 1)):
            for start in range(gap % run, length - gap, 2 * gap):
                lows = range(start, min(start + gap, length - gap))
                yield from ((i, i + gap) for i in lows if i // (2 * run) == (i + gap) // (2 * run))


def _entries(x: Array, axis: int) -> list[Array]:
    return [lax.index_in_dim(x, i, axis) for i in range(x.shape[axis])]


def _goes_before(a: Sequence[Array], b: Sequence[Array]) -> Array:
    before = a[-1] < b[-1]
    for x, y in zip(a[-2::-1], b[-2::-1], strict=True):
        before = (x < y) | ((x == y) & before)
    return before


def _look_up(wanted: Array, labels: Sequence[Array], values: Sequence[Array]) -> Array:
    result = values[0]
    for label, value in zip(labels[1:], values[1:], strict=True):
        result = jnp.where(label == wanted, value, result)
    return result
