"""Evaluates and inspects symbolic sizes, through private parts of JAX."""

import functools
import operator
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax._src import hijax
from jax.extend.core import unsafe_am_i_under_a_jit_DO_NOT_USE

from jaxshape.compat import private

# An operation as an object that holds its own types, as `searchsorted` and `ldexp` are since 0.12.
HighLevelPrimitive: Any = getattr(hijax, "HiPrim", None) or vars(hijax)["VJPHiPrimitive"]
_variables = private.SymbolicSize._get_vars
# A decorator that caches by the arguments and by settings such as 64-bit mode, until `jax.clear_caches`.
cached_as_traces_are: Any = private.cache(max_size=4096)


def size_variables(size: Any) -> set[str]:
    """The names of the variables in a size."""
    return _variables(size) if jax.export.is_symbolic_dim(size) else set()


def evaluate_size(size: Any, values: Mapping[str, Any]) -> Any:
    """A size with integers, other symbolic sizes or traced scalars in place of its variables.

    JAX's own evaluation works in 32 bits, which the element count of an `(n, n)` array can exceed.
    """
    if not jax.export.is_symbolic_dim(size):
        return size
    terms = []
    for term, coefficient in size._sorted_terms:
        factors = [_evaluate_factor(f, values) for f, power in term._factors for _ in range(power)]
        if coefficient != 1 or not factors:
            factors.append(int(coefficient))
        terms.append(functools.reduce(operator.mul, factors))
    return functools.reduce(operator.add, terms)


def _evaluate_factor(factor: Any, values: Mapping[str, Any]) -> Any:
    if factor.var is not None:
        return values[factor.var]
    a, b = (evaluate_size(operand, values) for operand in factor.operands)
    traced = isinstance(a, jax.Array) or isinstance(b, jax.Array)
    operations: dict[str, Any] = {
        "floordiv": operator.floordiv,
        "mod": operator.mod,
        "max": jax.numpy.maximum if traced else jax.core.max_dim,
        "min": jax.numpy.minimum if traced else jax.core.min_dim,
    }
    return operations[factor.operation](a, b)


def overflows(size: Any, values: Mapping[str, int]) -> bool:
    """Whether a size, or a step on the way to it, is too large for the integer that `dim_as_value` gives."""
    integer = jax.dtypes.canonicalize_dtype(np.int64).type
    try:
        with np.errstate(over="raise"):
            evaluate_size(size, {name: integer(value) for name, value in values.items()})
    except (FloatingPointError, OverflowError):
        return True
    return False


def holder_of_functions(eqn: Any) -> str | None:
    """The name of a high-level primitive with functions among its parameters, such as that of `custom_root`."""
    held = (x for x in eqn.params.values() if isinstance(x, HighLevelPrimitive))
    return next((type(x).__name__ for x in held if any(map(callable, x.params.values()))), None)


def is_staging() -> bool:
    """Whether operations are being recorded for a later compilation, as under `jit` or in a `scan`."""
    return unsafe_am_i_under_a_jit_DO_NOT_USE()
