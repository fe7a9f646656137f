"""Reductions and running reductions down the first axis, a whole row at a time."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxshape.backends.kernels.windows import Combine

_FAN_IN = 8
BLOCK = 64  # the most terms that are added in a row, which keeps the error near that of a tree
_COMBINE: dict[str, Combine] = {
    "sum": lax.add,
    "prod": lax.mul,
    "max": lax.max,
    "min": lax.min,
    "and": lax.bitwise_and,
    "or": lax.bitwise_or,
    "xor": lax.bitwise_xor,
}


def _operation(name: str) -> str:
    return next(operation for operation in ("xor", *_COMBINE) if name.endswith(operation))


def combiner(name: str) -> Combine:
    """Returns the function with which a primitive such as `reduce_sum` or `cummax` joins two values."""
    return _COMBINE[_operation(name)]


def neutral(name: str, dtype: Any) -> Any:
    """Returns the value that a primitive such as `reduce_sum`, `cummax` or `argmin` ignores."""
    operation = "max" if name == "cumlogsumexp" else _operation(name)
    if operation in ("sum", "or", "xor", "prod"):
        return np.array(operation == "prod", dtype)
    if operation == "and":
        return ~np.array(0, dtype)
    if dtype == np.bool_:
        return np.array(operation == "min")
    if jnp.issubdtype(dtype, jnp.integer):
        limits: Any = jnp.iinfo(dtype)
    elif np.isinf(np.array(np.inf, dtype)):
        infinity = np.inf if operation == "min" else -np.inf
        return np.array(complex(infinity, infinity) if jnp.iscomplexobj(np.empty(0, dtype)) else infinity, dtype)
    else:  # some 8-bit floats have no infinity
        limits = jnp.finfo(dtype)
    return np.array(limits.max if operation == "min" else limits.min, dtype)


def fold_rows(x: Array, combine: Combine) -> Array:
    """Reduces the first axis of `x` by a tree of elementwise operations on groups of rows."""
    while len(x) > 2 * _FAN_IN:
        rows, left_over = divmod(len(x), _FAN_IN)
        folded = functools.reduce(combine, (x[i * rows : (i + 1) * rows] for i in range(_FAN_IN)))
        x = jnp.concatenate([folded, x[-left_over:]]) if left_over else folded
    return functools.reduce(combine, (x[i] for i in range(len(x))))


def largest_divisor(count: int, most: int) -> int:
    return max(divisor for divisor in range(1, most + 1) if count % divisor == 0)


def add_compensated(total: Array, term: Array) -> tuple[Array, Array]:
    """Returns `total + term`, and the rounding error, which the caller adds to the next term (Kahan summation)."""
    new = total + term
    lost = term - (new - total)
    return new, jnp.where(jnp.isfinite(lost), lost, 0)


def running(x: Array, combine: Combine, identity: ArrayLike, reverse: bool) -> Array:
    """Returns the running reduction down the first axis, by a scan that carries one row."""
    step = lambda so_far, row: (combine(so_far, row),) * 2
    return lax.scan(step, jnp.full_like(x[0], identity), x, reverse=reverse)[1]


def running_float_sum(x: Array, reverse: bool) -> Array:
    """Returns `cumsum(x, 0)`.

    To stay accurate, it sums each block from zero and adds a compensated total of the earlier blocks.
    """
    if len(x) <= BLOCK:
        return running(x, lax.add, jnp.zeros((), x.dtype), reverse)
    zero = jnp.zeros_like(x[0])

    def add_block(block: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        base, lost, sums = state

        def add_row(i: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            partial, sums = state
            row = (len(x) - 1 - i if reverse else i).astype(np.uint32)
            partial += lax.dynamic_index_in_dim(x, row, keepdims=False)
            return partial, lax.dynamic_update_index_in_dim(sums, base + partial, row, 0)

        stop = jnp.minimum((block + 1) * BLOCK, len(x))
        partial, sums = lax.fori_loop(block * BLOCK, stop, add_row, (lost, sums))
        return *add_compensated(base, partial), sums

    return lax.fori_loop(0, -(-len(x) // BLOCK), add_block, (zero, zero, jnp.zeros_like(x)))[2]
