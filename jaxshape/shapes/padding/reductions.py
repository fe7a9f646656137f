"""Runs softmax, running sums, sorts and `top_k` on padded arrays, whose padding is set to a value that changes nothing.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxshape.backends.kernels.reductions import neutral
from jaxshape.shapes.padding.interpreter import Site, padded


@padded("sub")
def subtract(site: Site) -> Any:
    """Subtracts. In the `x - max(x)` of a softmax, it first sets the padding of `x` to -inf (see `softmax.py`)."""
    axis = site.softmaxes.shifted.get(site.eqn.outvars[0])
    return site.bind() if axis is None else site.bind(site.masked([axis], -np.inf), site.operands[1])


@padded("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp")
def running_reduction(site: Site) -> Any:
    return site.bind(site.masked([site["axis"]], neutral(site.eqn.primitive.name, site.operands[0].dtype)))


@padded("reduce")
def reduction_by_function(site: Site) -> Any:
    if site.varying(site["dimensions"]):
        site.refuse("works along a padded axis")
    return site.bind()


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
    """Masks with the lowest value. For floats that is a NaN with every bit set, which `top_k` orders below -inf."""
    dtype = site.operands[0].dtype
    lowest = neutral("max", dtype)
    if jnp.issubdtype(dtype, jnp.floating):
        lowest = lax.bitcast_convert_type(np.array(-1, f"i{dtype.itemsize}"), dtype)
    return site.bind(site.masked([site["axis"]], lowest))
