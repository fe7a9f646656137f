"""Scaling by powers of two, which is exact and changes no pivot. It keeps the steps of a solve in range."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from jaxshape.analysis.structure import is_diagonal
from jaxshape.ir.linalg import diagonal
from jaxshape.rewrite.values import Value


def exponent(x: Array) -> Array:
    """Of each entry, in base two. It is read from the bits, so all copies of the expression agree."""
    info = jnp.finfo(x.dtype)
    bits = lax.bitcast_convert_type(jnp.abs(x), jnp.dtype(f"uint{info.bits}"))
    return ((bits >> info.nmant) & (2 * info.maxexp - 1)).astype("int32") - (info.maxexp - 1)


def shifted(x: Array, by: Array) -> Array:
    """`x * 2**by`. It takes two steps, as the power alone may be out of range."""
    info = jnp.finfo(x.dtype)
    for step in (by >> 1, by - (by >> 1)):
        biased = jnp.clip(step + (info.maxexp - 1), 1, 2 * info.maxexp - 2).astype(f"uint{info.bits}")
        x = x * lax.bitcast_convert_type(biased << info.nmant, info.dtype).astype(x.dtype)
    return x


def evenly_scaled(matrices: Sequence[Value], extra: Array | int) -> list[Array]:
    """Multiples of the matrices that are of one size. The multipliers have the product `2**extra`."""
    sizes = list(map(_middle_exponent, matrices))
    total, count = sum(sizes, extra), len(matrices)
    shifts = [(total + place) // count - size for place, size in enumerate(sizes)]
    return [shifted(x, by[..., None, None] if by.ndim else by) for x, by in zip(matrices, shifts, strict=True)]


def _middle_exponent(matrix: Value) -> Array:
    """Halfway between the largest entry and the smallest row or column, so that a graded matrix keeps both."""
    if is_diagonal(matrix.node):
        rows = columns = jnp.abs(diagonal(matrix))
    else:
        rows, columns = jnp.abs(matrix).max(-1), jnp.abs(matrix).max(-2)
    return (exponent(rows.max(-1)) + exponent(jnp.minimum(rows, columns).min(-1))) >> 1
