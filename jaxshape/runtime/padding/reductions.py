"""Operations that combine elements: the padding is set to a value that changes nothing."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxshape.ir import compat
from jaxshape.ir.properties import ELEMENTWISE
from jaxshape.runtime.padding.interpreter import Site, padded

_ALSO_ELEMENTWISE = """
    add_any bitcast_convert_type copy igamma_grad_a mulhi name optimization_barrier polynomial random_clone
    random_seed random_unwrap random_wrap stage stop_gradient threefry2x32
"""


@padded(*(primitive.name for primitive in ELEMENTWISE - {lax.sub_p}), *_ALSO_ELEMENTWISE.split())
def elementwise(site: Site) -> Any:
    """What happens in the padding stays there."""
    return site.bind()


@padded("sub")
def subtract(site: Site) -> Any:
    axis = site.softmaxes.shifted.get(site.eqn.outvars[0])
    return site.bind() if axis is None else site.bind(site.masked([axis], -np.inf), site.operands[1])


@padded("dim_as_value")
def size_as_number(site: Site) -> Any:
    return compat.retyped(site.padding.extent(site["dim"]), site.eqn.outvars[0].aval)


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


# The axes along which each of these mixes elements in a way that no mask undoes.
_MIXED_AXES: dict[str, Any] = {
    "fft": lambda site: range(-len(site["fft_lengths"]), 0),
    "reduce": lambda site: site["dimensions"],
    "lu_pivots_to_permutation": lambda site: [-1],
}


@padded(*_MIXED_AXES)
def across_other_axes(site: Site) -> Any:
    if site.varying(_MIXED_AXES[site.eqn.primitive.name](site)):
        site.refuse("works along a padded axis")
    return site.bind()


@padded("cholesky", "lu", "qr", "eigh", "eig", "svd", "triangular_solve")
def batch_of_matrices(site: Site) -> Any:
    """The matrices in the padding are cleared, since an iterative solver can spin on a NaN."""
    if site.varying([-2, -1]):
        site.refuse("works along a padded axis")
    return site.bind(*(site.masked(range(x.ndim), 0, i) for i, x in enumerate(site.operands)))


@padded("random_bits", "random_split", "random_fold_in")
def draw_for_each_key(site: Site) -> Any:
    if any(map(site.padding.varies, site.eqn.params.get("shape", ()))):
        site.refuse("draws random values in a padded shape")
    # Other generators draw for a whole array of keys at once.
    if jax.random.key_impl(site.operands[0]) != "threefry2x32":
        site.refuse("draws random values from a padded array of keys")
    return site.bind()
