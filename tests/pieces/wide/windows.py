"""Convolutions, pools, reductions and scatters, in any layout and geometry."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_NUMBERS = ("float32", "float32", "float32", "bfloat16", "float16", "int32", "int8", "uint8")


def _each(draw, count, *options):
    return tuple(draw.choice(options) for _ in range(count))


def _padding(draw, count):
    return [_each(draw, 2, 0, 0, 0, 1, 1, 2, 4, -1) for _ in range(count)]


def _with_gradient(draw, fun, *xs):
    if not jnp.issubdtype(xs[0].dtype, jnp.floating) or draw.chance(0.6):
        return draw.unshared(fun(*xs))
    y, pull_back = jax.vjp(fun, *xs)
    return draw.unshared(pull_back(draw.fresh(y.shape, y.dtype)))


def convolutions(draw):
    space, dtype = draw.choice([(700,), (26, 29), (26, 29), (9, 10, 11)]), draw.choice(_NUMBERS)
    rank, groups, depth, fan_out = len(space), draw.choice([1, 1, 3, 8]), *_each(draw, 2, 1, 1, 1, 2, 3)
    window = (draw.choice([200, 333]),) if rank == 1 and draw.chance(0.4) else _each(draw, rank, 1, 2, 3, 3, 4)
    orders = [tuple(draw.rng.permutation(rank + 2).tolist()) for _ in range(3)]
    placed = lambda shape, order: draw.fresh([shape[at] for at in np.argsort(order)], dtype)
    x = placed((draw.choice([1, 2, 7]), groups * depth, *space), orders[0])
    w = placed((groups * fan_out, depth, *window), orders[1])
    geometry = _each(draw, rank, 1, 1, 1, 2, 3), _padding(draw, rank), *(_each(draw, rank, 1, 1, 1, 1, 2) for _ in "ab")
    wide = draw.choice([None, None, "int32" if "int" in dtype else "float32"])
    numbers = lax.ConvDimensionNumbers(*orders)
    convolve = lambda x, w: lax.conv_general_dilated(x, w, *geometry, numbers, groups, preferred_element_type=wide)
    return _with_gradient(draw, convolve, x, w)


def pools(draw):
    shape, dtype = draw.choice([(9000,), (90, 101), (3, 40, 41), (2, 20, 21, 8)]), jnp.dtype(draw.choice(_NUMBERS))
    rank, limits = len(shape), (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.kind in "iu" else (-np.inf, np.inf)
    identity, combine = draw.choice([(limits[0], lax.max), (limits[1], lax.min), (0, lax.add)])
    sizes = (1, 2, 2, 3, 3, 5, 9, 17) if rank < 3 else (1, 2, 3)
    geometry = [_each(draw, rank, *sizes), _each(draw, rank, 1, 1, 2, 3), _padding(draw, rank)]
    geometry += [_each(draw, rank, 1, 1, 2, 3) if draw.chance(0.2) else None for _ in range(2)]
    pool = lambda x: lax.reduce_window(x, dtype.type(identity), combine, *geometry)
    return _with_gradient(draw, pool, draw.fresh(shape, dtype, special=combine is not lax.add))


def large_reductions(draw):
    shape = draw.choice([(5, 17000), (2, 3, 16500), (70, 2, 130), (700, 3, 64), (6000, 3), (40, 150, 4), (33, 257)])
    x, axis = draw.fresh(shape, draw.choice([*_NUMBERS, "bool"])), int(draw.rng.integers(len(shape)))
    x = draw.choice([x, x, x * x[:1], x > 0, x.reshape(*shape, 1)])
    if draw.chance(0.3):
        running = draw.choice([lax.cumsum, lax.cummax, lax.cummin, lambda x, *rest: lax.cumprod(jnp.sign(x), *rest)])
        return draw.unshared(running(x, axis, draw.chance(0.5)))
    reduce = draw.choice([jnp.sum, jnp.sum, jnp.max, jnp.min, jnp.any, jnp.mean, lambda x, at: jnp.prod(x // 2, at)])
    return draw.unshared(reduce(x, draw.choice([axis, axis, (0, 1), (0, -1)])))


def pair_forces(draw):
    """Symmetric and antisymmetric arrays over all pairs of points, and arrays that are nearly so."""
    n, coordinates = 130, draw.choice([(), (), (2,), (4,), (12,)])
    x, y = (draw.fresh((n, *coordinates)) for _ in range(2))
    eye = jnp.eye(n, k=draw.choice([0, 0, 1])).reshape(n, n, *[1] * len(coordinates))
    pairs = [x[:, None] - x, x[:, None] - x, y - y[:, None], x[:, None] * x, x[:, None] - y, eye + 0 * x[0]]
    unary = [jnp.tanh, jnp.abs, jnp.cos, jnp.sign, jnp.round, jnp.floor, jnp.square, jnp.negative, lambda a: a**3]
    unary += [lambda a: (a * a).sum(-1, keepdims=True) if coordinates else a + 1, lambda a: jnp.maximum(a, 0)]
    binary = [jnp.add, jnp.subtract, jnp.multiply, lambda a, b: a / (1 + b * b), lambda a, b: jnp.where(b > 0, a, 0)]
    for _ in range(draw.rng.integers(1, 4)):
        a, b = draw.choice(pairs[-2:] + pairs[:3]), draw.choice(pairs)
        pairs.append(draw.choice(unary)(a) if draw.chance(0.5) else draw.choice(binary)(a, b))
    return draw.unshared([pairs[-1].sum(0), pairs[-1].sum(draw.choice([1, -1]))])


def scatters(draw):
    shape = draw.choice([(70, 60, 8), (8, 3000, 1), (2100, 128, 1), (300, 30, 30)])
    dtype, count = draw.choice(_NUMBERS), shape[1] // draw.choice([1, 2])
    first = draw.rng.permutation(shape[1])[:count] - draw.choice([0, 0, 0, 2, -2])
    first = draw.choice([first, first, first // 2, draw.argument(first.astype("int32"))])
    at = draw.choice(
        [np.s_[:, first], np.s_[:, first], np.s_[:, first, :1], np.s_[:, first[:, None], np.arange(shape[2])[::-1]]]
    )
    x, mode = draw.fresh(shape, dtype), draw.choice([None, "drop", "clip"])
    update = getattr(x.at[at], draw.choice(["set", "add", "subtract", "multiply", "min", "max"]))
    return draw.unshared(update(draw.fresh(x[at].shape, dtype), mode=mode))


def products_of_other_types(draw):
    types = ("int8", "uint8", "int16", "bool", "int32", "float32", "complex64", "complex64", "bfloat16")
    m, k, n = _each(draw, 3, 48, 50, 65)
    a, b = (
        draw.fresh(shape, dtype, special="int" in dtype)
        for shape, dtype in zip([(m, k), (k, n)], _each(draw, 2, *types), strict=True)
    )
    narrow = lambda x: draw.choice([x, x & 7, x % 200, x >> 1]) if x.dtype.kind in "iu" else x
    wide = draw.choice([None, None, "int32", "float32"]) if {a.dtype.kind, b.dtype.kind} <= set("biu") else None
    return draw.unshared(jnp.matmul(narrow(a), narrow(b), preferred_element_type=wide))
