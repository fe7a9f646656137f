"""Runs two programs within 1 GiB that would take tens of GiB as written. Each takes about half a minute.

python benchmarks/sweeps/huge.py
"""

import sys

import jax.numpy as jnp
import numpy as np
from memory_limit import MIB, gradient

import jaxshape
from jaxshape.tools.measure.call import Call
from jaxshape.tools.measure.memory import resident_bytes, return_freed_memory_at_once

LIMIT = 1024 * MIB


def kernel_product(x, v):
    squares = jnp.sum(x**2, 1)
    return jnp.exp(x @ x.T - squares[:, None] / 2 - squares / 2) @ v


def within_limit(name, function, *shapes):
    rng = np.random.default_rng(0)
    args = [jnp.asarray(rng.standard_normal(shape, np.float32) / 3) for shape in shapes]
    compiled = jaxshape.optimize(function, memory_limit=LIMIT).lower(*args).compile()
    peak = resident_bytes(Call(compiled, tuple(args)))
    print(f"{name}: {peak / MIB:.0f} MiB", flush=True)
    return peak <= LIMIT


if __name__ == "__main__":
    return_freed_memory_at_once()
    attention = within_limit("attention with its gradient, 32,768 tokens", gradient, *[(32_768, 1, 64)] * 3)
    kernel = within_limit("kernel product, 200,000 points", kernel_product, (200_000, 16), (200_000, 4))
    sys.exit(not (attention and kernel))
