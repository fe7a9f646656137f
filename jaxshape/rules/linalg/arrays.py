"""Small helpers for the rules of linear algebra."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxshape import compat
from jaxshape.analysis.sizes import Shape, is_static

_SMALL = 2**20  # entries


def spread(x: Array, places: Mapping[int, int], shape: Shape) -> Array:
    """Broadcasts `x` to `shape`, with each axis at the place given for it. An axis with no place must have size 1."""
    order = sorted(places, key=places.__getitem__)
    unplaced = [axis for axis in range(x.ndim) if axis not in places]
    x = lax.squeeze(lax.transpose(x, [*unplaced, *order]), range(len(unplaced)))
    return x if x.shape == tuple(shape) else lax.broadcast_in_dim(x, shape, sorted(places.values()))


def scaled_side(node: Any) -> int | None:
    """Returns the operand that the node multiplies by a scalar, or None if it does something else."""
    sides = {lax.mul_p: (0, 1), lax.div_p: (0,), lax.neg_p: (0,)}.get(node.primitive, ())
    return next((side for side in sides if not any(x.ndim for at, x in enumerate(node.inputs) if at != side)), None)


def is_small(matrix: Any) -> bool:
    """Whether a fallback may hold this matrix in its dense form, though the fast form does without it."""
    return is_static(matrix.shape) and matrix.size <= _SMALL


def diagonal_matrix(entries: Array) -> Array:
    return jnp.where(jnp.eye(entries.shape[-1], dtype=bool), entries[..., None], 0)


def block_diagonal(first: Array, second: Array) -> Array:
    leading, m, n = [(0, 0)] * (first.ndim - 2), first.shape[-1], second.shape[-1]
    return jnp.pad(first, leading + [(0, n)] * 2) + jnp.pad(second, leading + [(m, 0)] * 2)


def not_a_number(dtype: Any) -> Array:
    """Returns the NaN with which JAX fills a failed factorization."""
    is_complex = jnp.issubdtype(dtype, jnp.complexfloating)
    return jnp.asarray(complex(jnp.nan, jnp.nan) if is_complex else jnp.nan, dtype)


def fails_on_nan(platform: str) -> bool:
    """Whether a NaN pivot fails a Cholesky factorization, as LAPACK defines it.

    Before jax 0.12.2 the CPU's kernel was OpenBLAS's, which goes on, and so spoils only what follows the NaN.
    """
    return platform != "cpu" or compat.VERSION >= (0, 12, 2)
