"""Small operations on axes and diagonals, in forms that hold no branch on the platform."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxshape import compat
from jaxshape.analysis.sizes import Shape


def spread(x: Array, places: Mapping[int, int], shape: Shape) -> Array:
    """`x` broadcast to `shape`, with its axes at these places. An axis with no place has size 1."""
    order = sorted(places, key=places.__getitem__)
    unplaced = [axis for axis in range(x.ndim) if axis not in places]
    x = lax.squeeze(lax.transpose(x, [*unplaced, *order]), range(len(unplaced)))
    return x if x.shape == tuple(shape) else lax.broadcast_in_dim(x, shape, sorted(places.values()))


def is_scaling(node: Any, side: int) -> bool:
    """Whether the node multiplies this operand by a scalar."""
    if node.primitive is lax.mul_p or (node.primitive is lax.div_p and side == 0):
        return node.inputs[1 - side].ndim == 0
    return node.primitive is lax.neg_p


def scaled_side(node: Any) -> int | None:
    """The operand that the node multiplies by a scalar."""
    return next((side for side in range(len(node.inputs)) if is_scaling(node, side)), None)


def diagonal(matrix: Array, offset: int = 0) -> Array:
    """Each row's entry on one diagonal. Where that is off the matrix, the nearest entry of the row."""
    rows = lax.iota("int32", matrix.shape[-1])
    return matrix.at[..., rows, rows + offset if offset else rows].get(mode="clip", wrap_negative_indices=False)


def diagonal_matrix(entries: Array) -> Array:
    return jnp.where(jnp.eye(entries.shape[-1], dtype=bool), entries[..., None], 0)


def block_diagonal(first: Array, second: Array) -> Array:
    leading, m, n = [(0, 0)] * (first.ndim - 2), first.shape[-1], second.shape[-1]
    return jnp.pad(first, leading + [(0, n)] * 2) + jnp.pad(second, leading + [(m, 0)] * 2)


def not_a_number(dtype: Any) -> Array:
    """What a failed factorization is filled with."""
    is_complex = jnp.issubdtype(dtype, jnp.complexfloating)
    return jnp.asarray(complex(jnp.nan, jnp.nan) if is_complex else jnp.nan, dtype)


def fails_on_nan(platform: str) -> bool:
    """Whether a NaN pivot fails a Cholesky factorization, as LAPACK defines it.

    Before jax 0.12.2 the CPU's kernel was OpenBLAS's, which goes on, and so spoils only what follows the NaN.
    """
    return platform != "cpu" or compat.VERSION >= (0, 12, 2)
