"""What programs hold between the patterns that rules look for."""

import jax
import jax.numpy as jnp
from generator import FLOATS, INTEGERS
from jax import lax

_REAL = tuple(dtype for dtype in FLOATS if dtype != "complex64")


def arithmetic(draw):
    x = draw.any_array()
    shape = tuple(1 if draw.chance(0.3) else size for size in x.shape[draw.rng.integers(x.ndim + 1) :])
    return draw.choice([jnp.add, jnp.subtract, jnp.multiply])(x, draw.array(shape, x.dtype))


def smooth_function(draw):
    return draw.choice([jnp.tanh, jnp.sin, jax.nn.softplus, jax.nn.sigmoid])(draw.any_array(dtypes=_REAL) / 4)


def kink(draw):
    x = draw.fresh(draw.shape(), draw.dtype(_REAL))
    return draw.choice([jax.nn.relu, jnp.abs, lambda x: jnp.maximum(x, 0.5), lambda x: jnp.where(x > 0, x, -0.0)])(x)


def reduction(draw):
    x = draw.any_array()
    axes = tuple(axis for axis in range(x.ndim) if draw.chance(0.5))
    return jnp.sum(x, axes, dtype=x.dtype, keepdims=draw.chance(0.3))


def conversion(draw):
    return draw.any_array(dtypes=(*INTEGERS, "bool")).astype(draw.dtype((*INTEGERS, "bool"))) * 1


def random_draw(draw):
    key = jax.random.key(draw.fresh((), "uint32"))
    return jax.random.uniform(jax.random.split(key)[1], draw.shape())


def nested_call(draw):
    wrap = draw.choice([jax.jit, jax.checkpoint, lambda f: lambda x: lax.cond(x.size > 2, f, jnp.negative, x)])
    return wrap(lambda x: x * x + x)(draw.any_array())
