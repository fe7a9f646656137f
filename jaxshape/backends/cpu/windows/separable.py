"""Convolutions whose kernel is an outer product, such as a box or a Gaussian.

Its vector for one axis is called a profile.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxshape.analysis.constants import reads_hoisted
from jaxshape.analysis.evaluation import known_array
from jaxshape.analysis.structure import PlacedFactor, factors, product_of
from jaxshape.backends.cpu.lowering import Limits, cpu_lowering
from jaxshape.backends.cpu.windows.convolution import Sizes, is_plain, lower, skips_padding, windows_of
from jaxshape.backends.kernels import convolution
from jaxshape.backends.kernels.keys import is_float, widened
from jaxshape.backends.kernels.windows import pool_steps
from jaxshape.ir.index_table import convolution_axes
from jaxshape.rewrite.values import Value

# A kernel's weight for each channel, and its profile for each spatial axis in the order of the passes. None stands
# for ones. The first profile has the kernel's size, so every pass has values of the size of the terms as written.
Profiles = tuple[Any, dict[int, Any]]

_EPSILON = np.finfo(np.float32).eps


@cpu_lowering(
    lax.conv_general_dilated_p,
    family="windows",
    numerics="real",
    fires=(lambda x, g: jax.scipy.signal.convolve2d(x, jnp.outer(g, g)), "f32[128, 128]", "f32[7]"),
    skips=(jax.scipy.signal.convolve2d, "f32[128, 128]", "f32[7, 7]"),
)
def convolve_by_axes(conv: Value, limits: Limits) -> Any:
    """Convolves with a kernel that is an outer product in one pass for each axis.

    A constant profile becomes sum pooling.
    """
    sizes = Sizes(conv)
    is_depthwise = sizes.depth == 1 and sizes.features == conv.feature_group_count
    is_dense = max(*conv.window_strides, *conv.lhs_dilation, conv.batch_group_count, 1) == 1
    if not (is_plain(conv) and is_depthwise and is_dense) or skips_padding(conv):
        return None
    if conv.size < limits["window_min_size"] or not limits["separable_min_taps"] <= sizes.taps <= sizes.positions:
        return None
    if found := _by_construction(conv) or _by_value(conv):
        scale, profiles = found
        steps = [pool_steps(w) if profiles[at] is None else w.size for at, w in enumerate(windows_of(conv))]
        if 2 * sum(steps) <= sizes.taps and max(steps) <= limits["unrolled_terms"]:
            return lower(conv, convolution.by_axes, scale, profiles)


def _by_construction(conv: Value) -> Profiles | None:
    """Returns the profiles of a kernel that the program builds as an outer product, or None."""
    kernel, spatial = conv.inputs[1], convolution_axes(conv)[1].spatial
    if kernel.dtype != conv.dtype:  # the product of its factors may have wrapped around
        return None
    groups: dict[int | None, list[PlacedFactor]] = {axis: [] for axis in (None, *spatial)}
    for factor in factors(PlacedFactor.whole(kernel.node)):
        axis, *others = factor.axes.intersection(spatial) or [None]
        if others:
            return None
        groups[axis].append(factor)
    products: list[Any] = [
        product_of(group, kernel, kernel.ndim, widened(conv.dtype)) if group else None for group in groups.values()
    ]
    scale, *profiles = products
    order = sorted(range(len(spatial)), key=lambda at: _offset_share(profiles[at], spatial[at]))
    if profiles[order[0]] is None or not is_float(conv.dtype):
        return scale, dict(enumerate(profiles))
    for at in (at for at in order[1:] if profiles[at] is not None):
        unit = _power_of_two(jnp.abs(profiles[at]).max(spatial[at], keepdims=True))
        profiles[at], scale = profiles[at] / unit, unit if scale is None else scale * unit
    profiles[order[0]] = profiles[order[0]] if scale is None else profiles[order[0]] * scale
    return None, {at: profiles[at] for at in order}


def _offset_share(profile: Any, axis: int) -> float:
    """Returns the share of a constant input that a profile lets through: 0 for a difference, 1 for an average.

    Passes run in this order, so that a difference is taken before its terms are rounded.
    """
    if profile is None:
        return 2.0
    table = profile if isinstance(profile, np.ndarray) else known_array(profile.node)
    if table is None or not np.isfinite(table).all() or not table.any():
        return 0.5
    return float(abs(table.sum(axis, np.float64)).sum() / abs(table).sum(dtype=np.float64))


def _power_of_two(x: Array) -> Array:
    """Returns the greatest power of two up to `x`, by which one divides without rounding.

    It is 1 if `x` is zero or not finite.
    """
    bits = np.dtype(f"uint{8 * x.dtype.itemsize}")
    power = lax.bitcast_convert_type(lax.bitcast_convert_type(x, bits) & np.array(np.inf, x.dtype).view(bits), x.dtype)
    return jnp.where(jnp.isfinite(power) & (power > 0), power, 1)


def _by_value(conv: Value) -> Profiles | None:
    """Returns the profiles of a constant kernel that is an outer product up to rounding, or None.

    They are read through its largest entry.
    """
    kernel, spatial = conv.inputs[1], convolution_axes(conv)[1].spatial
    table = known_array(kernel.node) if kernel.dtype == np.float32 else None
    if table is None or not np.isfinite(table).all():
        return None
    peak = np.unravel_index(abs(table).argmax(), table.shape)
    fixed = {axis: slice(peak[axis], peak[axis] + 1) for axis in spatial}
    through = lambda free: tuple(slice(None) if x == free else fixed.get(x, slice(None)) for x in range(table.ndim))
    scale = table[through(None)]
    if not scale.all():
        return None
    profiles: list[Array] = [table[through(axis)] / scale for axis in spatial]
    error = abs(math.prod(profiles, start=scale.astype(np.float64)) - table)
    if (error > 64 * _EPSILON * abs(table)).any() or (error.sum(spatial) > _EPSILON * abs(table).sum(spatial)).any():
        return None
    source = kernel if reads_hoisted(kernel.node) else table
    scale = source[through(None)]
    varying = [x if (x != 1).any() else None for x in profiles]
    first, *others = sorted(range(len(spatial)), key=lambda at: _offset_share(varying[at], spatial[at]))
    if varying[first] is None:
        return scale, dict.fromkeys(range(len(spatial)))
    ratios = {at: None if varying[at] is None else source[through(spatial[at])] / scale for at in others}
    return None, {first: source[through(spatial[first])], **ratios}
