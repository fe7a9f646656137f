"""Convolutions and pooling: the padding gets the value that the operation pads its own borders with."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxshape.backends.kernels.reductions import neutral
from jaxshape.ir.index_table import convolution_axes
from jaxshape.shapes.padding.interpreter import Site, padded
from jaxshape.shapes.padding.movement import pad

_MOST_TAPS = 49  # each tap of a weight gradient is a convolution of its own, and costs compile time


@padded("reduce_window_sum", "reduce_window_max", "reduce_window_min")
def pool(site: Site) -> Any:
    x = site.operands[0]
    _require_fixed(site, "window_strides", "base_dilation", "window_dilation", "window_dimensions")
    fill = neutral(site.eqn.primitive.name, x.dtype)
    if not _borders_vary(site):
        return site.bind(site.masked(range(x.ndim), fill))
    x = _with_borders(site, range(x.ndim), site["base_dilation"], fill)
    return site.bind(x, padding=((0, 0),) * x.ndim, base_dilation=(1,) * x.ndim)


@padded("select_and_scatter_add")
def pool_gradient(site: Site) -> Any:
    _require_fixed(site, "window_strides", "window_dimensions")
    if _borders_vary(site):
        site.refuse("has borders whose width depends on a padded size")
    axes, operation = range(site.operands[0].ndim), "max" if site["select_prim"] is lax.ge_p else "min"
    return site.bind(site.masked(axes, 0), site.masked(axes, neutral(operation, site.operands[1].dtype), 1))


@padded("conv_general_dilated")
def convolution(site: Site) -> Any:
    (lhs_batch, lhs_feature, lhs_space), (rhs_out, rhs_in, rhs_space), _ = convolution_axes(site.node)
    _require_fixed(site, "window_strides", "lhs_dilation", "rhs_dilation")
    # Groups cut an axis into equal parts, whose bounds move with its size.
    for count, axis in ((site["feature_group_count"], lhs_feature), (site["batch_group_count"], lhs_batch)):
        if count != 1 and (site.varying([axis]) or site.varying([rhs_out], 1)):
            site.refuse("cuts a padded axis into groups")
    rhs = site.masked([rhs_in, *rhs_space], 0, 1)
    if not _borders_vary(site) and not site.varying(rhs_space, 1):
        return site.bind(site.masked([lhs_feature, *lhs_space], 0), rhs)
    lhs = _with_borders(site, lhs_space, site["lhs_dilation"], np.zeros((), site.operands[0].dtype))
    return _tap_by_tap(site, site.padding.mask(lhs, site.shape(), [lhs_feature], 0), rhs)


def _tap_by_tap(site: Site, lhs: Array, rhs: Array) -> Array:
    """A convolution without borders, computed apart for each offset along the axes of a padded window.

    A weight gradient has such a window. Its padding, though zero, would meet true elements of `lhs` and
    make NaN of an infinity there. For a single offset, those elements can be masked.
    """
    lhs_space, rhs_space, out_space = (axes.spatial for axes in convolution_axes(site.node))
    spatial = [i for i, axis in enumerate(rhs_space) if site.varying([axis], 1)]
    counts = [site.result_shape()[out_space[i]] for i in spatial]
    if any(map(site.padding.varies, counts)) or math.prod(site.padding.capacity(counts)) > _MOST_TAPS:
        site.refuse("slides a window of a padded size over many positions")
    counts, taps = site.padding.capacity(counts), []
    for offsets in itertools.product(*map(range, counts)):
        seen, shape = lhs, list(lhs.shape)
        for i, offset in zip(spatial, offsets, strict=True):
            axis, start = lhs_space[i], offset * site["window_strides"][i]
            shape[axis] = (site.shape(1)[rhs_space[i]] - 1) * site["rhs_dilation"][i] + 1
            seen = lax.slice_in_dim(seen, start, start + site.padding.capacity(shape[axis]), axis=axis)
        seen = site.padding.mask(seen, shape, lhs_space, 0)
        taps += site.bind(seen, rhs, padding=((0, 0),) * len(lhs_space), lhs_dilation=(1,) * len(lhs_space))
    for i, count in reversed(list(zip(spatial, counts, strict=True))):
        taps = [jnp.concatenate(taps[j : j + count], out_space[i]) for j in range(0, len(taps), count)]
    return taps[0]


def _require_fixed(site: Site, *parameters: str) -> None:
    for parameter in parameters:
        if any(map(site.padding.varies, site[parameter])):
            site.refuse(f"has {parameter} that depend on a padded size")


def _borders_vary(site: Site) -> bool:
    """Whether the low padding depends on a padded size, as that of "SAME" with a stride does."""
    return any(site.padding.varies(low) for low, _ in site["padding"])


def _with_borders(site: Site, axes: Sequence[int], dilation: Sequence[int], fill: Any) -> Array:
    """The first operand with its borders and dilation written out."""
    config = [(0, 0, 0)] * len(site.shape())
    for axis, (low, high), step in zip(axes, site["padding"], dilation, strict=True):
        config[axis] = (low, high, step - 1)
    return pad(site.padding, site.operands[0], site.shape(), fill, config)
