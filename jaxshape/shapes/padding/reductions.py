"""Operations that combine elements: the padding is set to a value that changes nothing."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxshape.shapes.padding.interpreter import Site, padded


@padded("sub")
def subtract(site: Site) -> Any:
    """The one mask of a softmax goes here."""
    axis = site.softmaxes.shifted.get(site.eqn.outvars[0])
    return site.bind() if axis is None else site.bind(site.masked([axis], -np.inf), site.operands[1])


def neutral(operation: str, dtype: Any) -> Any:
    """The value that an operation such as "sum" or "max" ignores."""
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


@padded("reduce_sum")
def total(site: Site) -> Any:
    return site.bind(site.summable(site["axes"]))


@padded("reduce_prod", "reduce_max", "reduce_min", "reduce_and", "reduce_or", "reduce_xor")
@padded("argmax", "argmin")
def reduction(site: Site) -> Any:
    """If the padding ties for the extreme, a true element still comes first."""
    operation = site.eqn.primitive.name.removeprefix("reduce_").removeprefix("arg")
    return site.bind(site.masked(site["axes"], neutral(operation, site.operands[0].dtype)))


@padded("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp")
def running_reduction(site: Site) -> Any:
    operation = site.eqn.primitive.name.removeprefix("cum")
    return site.bind(site.masked([site["axis"]], neutral(operation, site.operands[0].dtype)))


@padded("dot_general")
def contraction(site: Site) -> Any:
    """Both sides are masked, because 0 * NaN is NaN."""
    contracting, _ = site["dimension_numbers"]
    return site.bind(*(site.summable(axes, side) for side, axes in enumerate(contracting)))


@padded("sort")
def sort(site: Site) -> Any:
    """The padding gets the keys that sort last, and a stable sort keeps it behind true keys that tie."""
    if not site.varying([site["dimension"]]):
        return site.bind()
    keys = [site.masked([site["dimension"]], _last(site.operands[i].dtype), i) for i in range(site["num_keys"])]
    return site.bind(*keys, *site.operands[len(keys) :], is_stable=True)


def _last(dtype: Any) -> Any:
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return complex(np.nan, np.nan)
    return np.nan if jnp.issubdtype(dtype, jnp.floating) else neutral("min", dtype)


@padded("top_k")
def top_k(site: Site) -> Any:
    """`top_k` orders floats by their bits, so a NaN with every bit set is below even -inf."""
    dtype = site.operands[0].dtype
    lowest = neutral("max", dtype)
    if jnp.issubdtype(dtype, jnp.floating):
        lowest = lax.bitcast_convert_type(np.array(-1, f"i{dtype.itemsize}"), dtype)
    return site.bind(site.masked([site["axis"]], lowest))
