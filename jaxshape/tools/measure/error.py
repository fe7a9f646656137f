"""How far two results are apart."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np


class Difference(NamedTuple):
    """How far two results are apart.

    `error` is a share of an output's largest finite magnitude, or infinite if no rounding explains it.
    """

    error: float
    description: str


_NONE = Difference(0.0, "the results are equal")


def largest_difference(got: Any, want: Any) -> Difference:
    """The difference in the output where `got` is furthest from `want`. Both are pytrees of arrays."""
    (got_leaves, got_tree), (want_leaves, want_tree) = jax.tree.flatten(got), jax.tree.flatten(want)
    if got_tree != want_tree:  # type: ignore[operator]
        return Difference(math.inf, "the results have another tree structure")
    pairs = enumerate(zip(got_leaves, want_leaves, strict=True))
    differences = (_difference(a, b, f"output {index}") for index, (a, b) in pairs)
    return max(differences, key=lambda difference: difference.error, default=_NONE)


def _difference(got: Any, want: Any, name: str) -> Difference:
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        types = f"{got.dtype}{list(got.shape)}, not {want.dtype}{list(want.shape)}"
        return Difference(math.inf, f"{name} is {types}")
    if jax.dtypes.issubdtype(want.dtype, jax.dtypes.prng_key):
        got, want = jax.random.key_data(got), jax.random.key_data(want)
    if not jax.dtypes.issubdtype(want.dtype, np.inexact):
        return _NONE if np.array_equal(got, want) else Difference(math.inf, f"{name} has other values")

    wide = np.complex128 if np.iscomplexobj(want) else np.float64
    got, want = np.asarray(got).astype(wide), np.asarray(want).astype(wide)
    finite = np.isfinite(want)
    if not (np.isfinite(got[finite]).all() and np.array_equal(got[~finite], want[~finite], equal_nan=True)):
        return Difference(math.inf, f"{name} has other NaNs or infinities")
    distance = float(np.abs(got[finite] - want[finite]).max(initial=0))
    if distance == 0:
        return _NONE
    scale = float(np.abs(want[finite]).max())
    error = distance / scale if scale else math.inf
    return Difference(error, f"{name} is off by {distance:.3g}, in values of up to {scale:.3g}")
