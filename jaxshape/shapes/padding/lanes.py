"""Operations that keep the positions along a padded axis apart, so that what happens in the padding stays there."""

from typing import Any

import jax
from jax import lax

from jaxshape import compat
from jaxshape.ir.properties import ELEMENTWISE
from jaxshape.shapes.padding.interpreter import Site, padded

_ALSO_ELEMENTWISE = """
    add_any bitcast_convert_type copy igamma_grad_a mulhi name optimization_barrier polynomial random_clone
    random_seed random_unwrap random_wrap stage stop_gradient threefry2x32
"""


@padded(*(primitive.name for primitive in ELEMENTWISE - {lax.sub_p}), *_ALSO_ELEMENTWISE.split())
@padded("broadcast_in_dim", "transpose", "squeeze", "iota", "stack", "unstack", "empty")
def keeps_the_corner(site: Site) -> Any:
    return site.bind()


@padded("dim_as_value")
def size_as_number(site: Site) -> Any:
    return compat.retyped(site.padding.extent(site["dim"]), site.eqn.outvars[0].aval)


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
