"""Chains of operations that only move elements, and arithmetic on copies and on constants."""

import math

import jax.numpy as jnp
import numpy as np
from jax import lax

_ORDERED = ("float32", "float16", "int32", "uint8")


def _broadcast(draw, x):
    rank = x.ndim + draw.choice([0, 1, 1, 2]) * (x.ndim < 4)
    axes = sorted(draw.rng.choice(rank, x.ndim, replace=False).tolist())
    sizes = dict(zip(axes, x.shape, strict=True))
    shape = [draw.size((0, 1, 1, 1, 2, 2, 3, 3)) if sizes.get(axis, 1) == 1 else sizes[axis] for axis in range(rank)]
    return lax.broadcast_in_dim(x, shape, axes)


def _transpose(draw, x):
    return x.transpose(draw.rng.permutation(x.ndim).tolist())


def _reshape(draw, x):
    cut = draw.rng.integers(x.ndim + 1)
    merged = (*x.shape[:cut], math.prod(x.shape[cut : cut + 2]), *x.shape[cut + 2 :])
    return draw.choice([x.squeeze, x.ravel, lambda: x.reshape(merged), lambda: x.reshape(x.shape[::-1])])()


def _reverse(draw, x):
    return lax.rev(x, [axis for axis in range(x.ndim) if draw.chance(0.6)])


def _slice(draw, x):
    bounds = [sorted(draw.rng.integers(n + 1, size=2).tolist()) if draw.chance(0.4) else (0, n) for n in x.shape]
    return lax.slice(x, [a for a, _ in bounds], [b for _, b in bounds], [draw.choice([1, 1, 1, 2]) for _ in bounds])


def _window(draw, x):
    starts = [int(draw.rng.integers(-1, n + 2)) for n in x.shape]
    return lax.dynamic_slice(x, starts, [max(n - draw.choice([0, 1]), 0) for n in x.shape])


def _pad(draw, x):
    config = [
        (draw.choice([0, 0, 1, -(n > 1)]), draw.choice([0, 2, -(n > 1)]), draw.choice([0, 0, 0, 1])) for n in x.shape
    ]
    return lax.pad(x, np.array(draw.choice([0.0, 0.0, 0.0, -0.0, 1.0])).astype(x.dtype), config)


def _join(draw, x):
    x = jnp.atleast_1d(x)
    axis = draw.choice([0, 0, x.ndim - 1])
    other = draw.array((*x.shape[:axis], draw.size((0, 1, 2)), *x.shape[axis + 1 :]), x.dtype)
    return lax.concatenate(draw.choice([[x, other], [other, x], [other, x, other]]), axis)


def _split_and_join(draw, x):
    x = jnp.atleast_1d(x)
    parts = jnp.split(x, sorted(draw.rng.integers(len(x) + 1, size=2).tolist()))
    return lax.concatenate(draw.choice([parts, parts[1:], parts[::-1], parts[:1]]), 0)


def _stack(draw, x):
    stacked = jnp.stack([x, x + x], draw.choice([0, -1]))
    return draw.choice([lambda: stacked, lambda: jnp.unstack(stacked, axis=-1)[-1] if x.size else x])()


_MOVES = (_broadcast, _transpose, _reshape, _reverse, _slice, _slice, _window, _pad, _join, _split_and_join, _stack)


def _moved(draw, x, moves=_MOVES):
    favourites = [draw.choice(moves) for _ in range(2)]  # most rules need two of a kind, or one pair
    for _ in range(draw.rng.integers(2, 6)):
        x = draw.choice(favourites)(draw, x) if x.size <= 512 and x.ndim <= 4 else x
    return x


def moves(draw):
    return _moved(draw, draw.any_array())


def work_on_copies(draw):
    x = _broadcast(draw, draw.fresh(draw.shape(), draw.dtype(_ORDERED), special=True))
    axes = [axis for axis in range(x.ndim) if draw.chance(0.5)]
    y = lax.broadcast_in_dim(draw.fresh([x.shape[axis] for axis in axes], x.dtype), x.shape, axes)
    z = draw.choice([jnp.maximum, lambda x, y: jnp.where(y > 0, x, y), lambda x, y: lax.clamp(y, x, y + 1)])(x, y)
    reduced = tuple(axis for axis in range(x.ndim) if x.shape[axis] and draw.chance(0.5))
    return draw.unshared((z.max(reduced), (z > 0).all(reduced), y.sum(reduced), y.argmin(-1) if y.size > 1 else y))


def constants(draw):
    dtype = draw.dtype((*_ORDERED, "int8", "bfloat16"))
    table = jnp.arange(6, dtype=dtype) if draw.chance(0.5) else jnp.asarray(draw.rng.integers(0, 100, 6), dtype)
    table = _moved(draw, table.reshape(2, 3), (_transpose, _reshape, _reverse, _slice, _broadcast))
    table = draw.choice([lambda t: t * t - 3, lambda t: t / 4, lambda t: t // 3, lambda t: jnp.where(t > 2, t, -t)])(
        table
    )
    return draw.unshared((table, draw.array(table.shape, dtype) * table))
