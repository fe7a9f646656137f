"""What is provable about sizes, which are integers or `jax.export` symbolic dimensions.

A question about sizes has three answers: provably yes, provably no, and unknown. Every function here
returns True for the first alone, so `not known_equal(a, b)` does not mean `known_unequal(a, b)`.

Rules ask here, because Python's operators mislead: on symbolic sizes `a != b` is True when the answer
is unknown, and `a <= b` raises.
"""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import export
from jax.errors import InconclusiveDimensionOperation

Size: TypeAlias = Any  # JAX does not export the type of a symbolic dimension
Shape: TypeAlias = Sequence[Size]


def is_static(sizes: Size | Shape) -> bool:
    """Whether a size, or every size of a shape, is a plain integer."""
    if type(sizes) is int:
        return True
    if isinstance(sizes, Sequence):
        return not any(map(export.is_symbolic_dim, sizes))
    return not export.is_symbolic_dim(sizes)


def known_at_most(a: Size, b: Size) -> bool:
    """Whether `a <= b` for every value of the variables."""
    if type(a) is type(b) is int:
        return a <= b
    if not _comparable(a, b):
        return False
    try:
        return bool(a <= b)
    except InconclusiveDimensionOperation:
        return False


def known_less(a: Size, b: Size) -> bool:
    """Whether `a < b` for every value of the variables."""
    return known_at_most(a + 1, b)


def known_equal(a: Size, b: Size) -> bool:
    """Whether `a == b` for every value of the variables."""
    if type(a) is type(b) is int:
        return a == b
    # Constraints can pin two sizes together though they are spelled differently.
    return bool(a == b) or (known_at_most(a, b) and known_at_most(b, a))


def known_unequal(a: Size, b: Size) -> bool:
    """Whether `a != b` for every value of the variables."""
    return known_less(a, b) or known_less(b, a)


def known_zero(size: Size) -> bool:
    """Whether a size is always 0. `n - 1` is neither known to be zero nor known to be positive."""
    return known_equal(size, 0)


def known_positive(size: Size) -> bool:
    """Whether a size is always at least 1, as a bare variable is."""
    return known_at_most(1, size)


def same_shape(a: Shape, b: Shape) -> bool:
    """Whether two shapes have one rank and provably equal sizes."""
    return len(a) == len(b) and all(map(known_equal, a, b))


def same_count(a: Shape, b: Shape) -> bool:
    """Whether two shapes provably hold as many elements, so that a reshape between them cannot fail."""
    return known_equal(math.prod(a), math.prod(b))


def known_nonempty(shape: Shape) -> bool:
    """Whether an array of this shape always has an element."""
    return all(map(known_positive, shape))


def size_as(dtype: Any, size: Size) -> Any:
    """A size as a value of this type. A product of sizes may be more than a 32-bit integer holds."""
    return jnp.asarray(np.asarray(size).astype(dtype) if is_static(size) else size).astype(dtype)


def _comparable(a: Size, b: Size) -> bool:
    """Whether JAX can compare two sizes. Variables of different scopes are unrelated, even under one name."""
    return is_static(a) or is_static(b) or a.scope is b.scope
