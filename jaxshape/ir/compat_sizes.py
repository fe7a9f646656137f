"""The private parts of JAX that tracing once for many sizes needs."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax._src import core, hijax, util
from jax._src.lax import lax
from jax.extend.core import unsafe_am_i_under_a_jit_DO_NOT_USE

from jaxshape.ir.compat import evaluate_size

# An operation as an object that holds its own types, as `searchsorted` and `ldexp` are since 0.12.
HighLevelPrimitive: Any = getattr(hijax, "HiPrim", None) or vars(hijax)["VJPHiPrimitive"]


def size_as_value(size: Any) -> Any:
    """A size as the weakly typed scalar that the primitive `dim_as_value` gives."""
    return typed_as(size, core.dim_value_aval())


def overflows(size: Any, values: Mapping[str, int]) -> bool:
    """Whether a size, or a step on the way to it, is too large for the type of that scalar."""
    integer = jax.dtypes.canonicalize_dtype(np.int64).type
    try:
        with np.errstate(over="raise"):
            evaluate_size(size, {name: integer(value) for name, value in values.items()})
    except (FloatingPointError, OverflowError):
        return True
    return False


def typed_as(x: Any, aval: Any) -> Any:
    """`x` with the dtype of `aval`, and weakly typed if that is."""
    given = jax.typeof(x)
    if (given.dtype, given.weak_type) == (aval.dtype, aval.weak_type):
        return x
    return lax._convert_element_type(x, aval.dtype, aval.weak_type)


def holder_of_functions(eqn: Any) -> str | None:
    """The name of a high-level primitive with functions among its parameters, such as that of `custom_root`."""
    held = (x for x in eqn.params.values() if isinstance(x, HighLevelPrimitive))
    return next((type(x).__name__ for x in held if any(map(callable, x.params.values()))), None)


def cached_as_traces_are(fun: Callable[..., Any]) -> Any:
    """By the arguments and by settings such as 64-bit mode, and until `jax.clear_caches`."""
    return util.cache(max_size=4096)(fun)


def is_staging() -> bool:
    """Whether operations are being recorded for a later compilation, as under `jit` or in a `scan`."""
    return unsafe_am_i_under_a_jit_DO_NOT_USE()


def with_weak_type(array: jax.Array) -> jax.Array:
    """The same buffers, weakly typed. Every public way to say so compiles once for each shape."""
    concrete: Any = array
    aval = concrete.aval.update(weak_type=True)
    return type(concrete)(aval, array.sharding, concrete._arrays, committed=array.committed)
