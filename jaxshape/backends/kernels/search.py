"""`jnp.searchsorted` in a table of one axis. Where the table is not sorted, it still gives what bisection gives."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxshape.backends.kernels.keys import order_key


def by_counting(table: Array, queries: Array, right: bool) -> Array:
    """For a short table: the number of entries that go before each query."""
    keys = order_key(table)

    def count() -> Array:
        passed = (_passes(queries, keys[i], right).astype(np.uint32) for i in range(len(table)))
        return functools.reduce(lax.add, passed)

    return lax.cond(jnp.all(keys[:-1] <= keys[1:]), count, lambda: _bisect(keys, queries, right))


def by_interpolation(table: Array, queries: Array, right: bool) -> Array:
    """In an evenly spaced table, arithmetic finds the nearest entry, and one comparison settles the side.

    `position` never decreases. So if it puts each entry near its own index, then the entries before the
    nearest one are below the query, and those after it are above.
    """
    keys, last = order_key(table), len(table) - 1
    real = lambda x: x.astype(jnp.promote_types(x.dtype, np.float32))
    scale = last / (real(table[-1]) - real(table[0]))
    position = lambda x: (real(x) - real(table[0])) * scale
    is_even = (scale > 0) & jnp.all(abs(position(table) - np.arange(last + 1, dtype=np.float32)) < 0.25)

    def interpolate() -> Array:
        place = position(queries) + 0.5
        nearest = jnp.where(place < last, jnp.maximum(place, 0), last).astype(np.uint32)  # NaN goes last
        return nearest + _passes(queries, _read(keys, nearest), right)

    return lax.cond(is_even, interpolate, lambda: _bisect(keys, queries, right))


def _bisect(keys: Array, queries: Array, right: bool) -> Array:
    """Probes the entries that JAX probes."""

    def halve(_: int, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = (low + high) >> 1
        passed = _passes(queries, _read(keys, middle), right)
        return jnp.where(passed, middle, low), jnp.where(passed, high, middle)

    bounds = jnp.zeros_like(queries, np.uint32), jnp.full_like(queries, len(keys), np.uint32)
    return lax.fori_loop(0, len(keys).bit_length(), halve, bounds, unroll=True)[1]


def _passes(queries: Array, key: Array, right: bool) -> Array:
    return order_key(queries) >= key if right else order_key(queries) > key


def _read(keys: Array, index: Array) -> Array:
    return keys.at[index].get(mode="promise_in_bounds")
