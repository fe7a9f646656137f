"""Sorts, ranks and searches, of every type and along every axis."""

import jax.numpy as jnp
import numpy as np
from jax import lax

_ORDERED = ("float32", "float32", "float16", "bfloat16", "int32", "int16", "int8", "uint8", "uint32", "bool")


def _keys(draw, shape):
    """With many ties, with few, or within a range that shows in the program."""
    dtype = jnp.dtype(draw.choice(_ORDERED))
    x = draw.fresh(shape, dtype, special=True)
    if dtype.kind == "b":
        return x
    if draw.chance(0.4):
        spread = draw.rng.standard_normal(shape) * draw.choice([1, 100, 1e4, 1e9])
        x = jnp.where(x == 1, x, draw.argument((spread.astype(int) if dtype.kind in "iu" else spread).astype(x.dtype)))
    if dtype.kind not in "iu" or draw.chance(0.4):
        return x
    bounded = [
        *[lambda x: x & 3, lambda x: x % 5, lambda x: lax.rem(x, x.dtype.type(3)), lambda x: jnp.clip(x, 1, 4)],
        *[jnp.sign, jnp.abs, jnp.negative, jnp.invert, lambda x: x >> 6, lambda x: x // 2, lambda x: x * 100],
        *[lambda x: x | 1, lambda x: x ^ 2, lambda x: x - 2, lambda x: x + 126, lambda x: x.astype("int8")],
        *[lambda x: (x > 0).astype(x.dtype), lambda x: jnp.where(x > 1, x, 7), lambda x: x.astype("uint32")],
    ]
    x = draw.choice(bounded[:5])(x)
    for _ in range(draw.rng.integers(3)):
        x = draw.choice(bounded)(x)
    return x


def _layout(draw):
    """A shape, and the axis to sort."""
    length, rows = draw.choice(
        [(2, 300), (3, 200), (8, 70), (12, 64), (13, 64), (31, 66), (130, 4), (600, 1), (4100, 1)]
    )
    others = draw.choice([[rows], [rows], [2, (rows + 1) // 2], [1, rows], [] if rows == 1 else [rows]])
    axis = int(draw.rng.integers(len(others) + 1))
    return (*others[:axis], length, *others[axis:]), axis


def _ranks(draw, x, axis):
    n, k = x.shape[axis], draw.choice([1, 2, 3, 9])
    middle = slice(n // 2 - 1, n // 2 + 1)
    places = [0, -1, 1, n // 2, middle, slice(k), slice(-k, None), slice(1, k + 1), slice(None, None, n - 1)]
    places += [slice(None, -k - 1, -1), np.array([0, n // 2, n + 3]), slice(None), slice(None), slice(None)]
    return x[(slice(None),) * axis + (draw.choice(places),)]


def sorts(draw):
    shape, axis = _layout(draw)
    x, descending = _keys(draw, shape), draw.chance(0.3)
    others = lambda: [_keys(draw, shape) for _ in range(draw.choice([1, 2]))]
    forms = [
        *[lambda: [jnp.sort(x, axis, descending=descending)], lambda: [jnp.argsort(x, axis, descending=descending)]]
        * 2,
        lambda: [jnp.argsort(jnp.argsort(x, axis, descending=descending), axis)],
        lambda: [jnp.take_along_axis(x, jnp.argsort(x, axis), axis)],
        lambda: [jnp.lexsort([x, *others()], axis)],
        lambda: lax.sort([x, *others()], axis, num_keys=draw.choice([1, 2])),
        lambda: lax.sort([jnp.argsort(x, axis), *others()], axis, num_keys=draw.choice([1, 2])),
    ]
    return draw.unshared([_ranks(draw, y, axis) for y in draw.choice(forms)()])


def order_statistics(draw):
    shape, axis = _layout(draw)
    x, k = _keys(draw, shape), min(draw.choice([1, 2, 5, 40, 200]), shape[axis])
    forms = [
        lambda: draw.choice([jnp.median, jnp.nanmedian])(x, axis),
        lambda: jnp.quantile(x, draw.choice([0.0, 0.3, 1.0]), axis, method=draw.choice(["linear", "lower", "nearest"])),
        lambda: jnp.partition(x, k - 1, axis),
        lambda: jnp.unique(x, size=k, return_counts=True),
        *[lambda: [_ranks(draw, y, axis) for y in lax.top_k(x, k, axis=axis)]] * 4,
    ]
    return draw.unshared(draw.choice(forms)())


def places_of_extremes(draw):
    x = draw.fresh(draw.choice([(256, 130), (2, 3, 6000), (33000,)]), special=True)
    x = jnp.where(jnp.isnan(x) & draw.chance(0.7), -0.0, draw.choice([x, jnp.minimum(x, 0), jnp.maximum(x, -0.0)]))
    return draw.unshared(draw.choice([jnp.argmax, jnp.argmin, jnp.nanargmax, lambda x, _: lax.top_k(x, 1)])(x, -1))


def searches(draw):
    length, queries = draw.choice([1, 2, 7, 32, 33, 100]), _keys(draw, draw.choice([(4096,), (90, 100), (33000,)]))
    first, step = draw.choice([-2, 0, 1, 2**24]), draw.choice([1, 1, 0.5, 0.1, -1, 0, 1e7])
    even = draw.argument((first + step * np.arange(length)).astype(queries.dtype))
    table = draw.choice([even, even, jnp.sort(_keys(draw, (length,))), _keys(draw, (length,))])
    forms = [
        lambda: jnp.searchsorted(table, queries, draw.choice(["left", "right"])),
        lambda: jnp.searchsorted(table, queries, method=draw.choice(["scan_unrolled", "sort"])),
        lambda: jnp.digitize(queries, table, draw.chance(0.5)),
        lambda: jnp.histogram(queries, table)[0],
    ]
    return draw.unshared(draw.choice(forms)())
