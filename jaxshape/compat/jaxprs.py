"""What is true of a jaxpr together with all its bodies."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import jax
import numpy as np

from jaxshape import compat

_WIDE = frozenset(map(np.dtype, ["float64", "int64", "uint64", "complex128"]))
_counts: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
_widths: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()


def bodies(params: Mapping[str, Any]) -> Iterator[Any]:
    """The jaxprs among an operation's parameters."""
    for value in params.values():
        if isinstance(value, tuple):
            if value and compat.is_jaxpr(value[0]):
                yield from filter(compat.is_jaxpr, value)
        elif compat.is_jaxpr(value):
            yield value


def operation_count(jaxpr: Any) -> int:
    """The number of operations if all calls were inlined: a body counts once for each operation that holds it."""
    if jaxpr not in _counts:
        _counts[jaxpr] = sum(1 + sum(map(operation_count, bodies(eqn.params))) for eqn in jaxpr.eqns)
    return _counts[jaxpr]


def has_wide_types(jaxpr: Any) -> bool:
    """Whether the jaxpr has a 64-bit type.

    A function may turn those on for a part of itself, and is rewritten after it has turned them off.
    """
    if jaxpr not in _widths:
        dtypes = {getattr(x.aval, "dtype", None) for eqn in jaxpr.eqns for x in (*eqn.invars, *eqn.outvars)}
        inner = (body for eqn in jaxpr.eqns for body in bodies(eqn.params))
        _widths[jaxpr] = not _WIDE.isdisjoint(dtypes) or any(map(has_wide_types, inner))
    return _widths[jaxpr]


def with_types_of(jaxpr: Any) -> contextlib.AbstractContextManager[Any]:
    """A context in which JAX does not narrow the 64-bit types of this jaxpr."""
    return jax.enable_x64(True) if has_wide_types(jaxpr) else contextlib.nullcontext()
