"""Reductions and running reductions down the first axis, a whole row at a time."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxshape.kernels.windows import Combine

_FAN_IN = 8
BLOCK = 64  # the most terms that are added in a row, which keeps the error near that of a tree


def fold_rows(x: Array, combine: Combine) -> Array:
    """A tree of elementwise operations on slabs of rows."""
    while len(x) > 2 * _FAN_IN:
        rows, left_over = divmod(len(x), _FAN_IN)
        folded = functools.reduce(combine, (x[i * rows : (i + 1) * rows] for i in range(_FAN_IN)))
        x = jnp.concatenate([folded, x[-left_over:]]) if left_over else folded
    return functools.reduce(combine, (x[i] for i in range(len(x))))


def running(x: Array, combine: Combine, identity: Array, reverse: bool) -> Array:
    step = lambda so_far, row: (combine(so_far, row),) * 2
    return lax.scan(step, jnp.full_like(x[0], identity), x, reverse=reverse)[1]


def running_float_sum(x: Array, reverse: bool) -> Array:
    """The sum starts again in each block, and is added to the total of the blocks before."""
    if len(x) <= BLOCK:
        return running(x, lax.add, jnp.zeros((), x.dtype), reverse)
    blocks = (len(x) - 1) // BLOCK  # that have a row after them
    whole = x[-blocks * BLOCK :] if reverse else x[: blocks * BLOCK]
    totals = whole.reshape(blocks, BLOCK, *x.shape[1:]).sum(1)
    bases = jnp.concatenate([jnp.zeros_like(x[:1]), jnp.cumsum(totals[::-1] if reverse else totals, 0)])

    def step(state: tuple[Array, Array], row: Array) -> tuple[tuple[Array, Array], Array]:
        done, partial = state
        partial = jnp.where(lax.rem(done, np.uint32(BLOCK)) == 0, row, partial + row)
        base = lax.dynamic_index_in_dim(bases, lax.div(done, np.uint32(BLOCK)), keepdims=False)
        return (done + 1, partial), base + partial

    return lax.scan(step, (np.uint32(0), jnp.zeros_like(x[0])), x, reverse=reverse)[1]
