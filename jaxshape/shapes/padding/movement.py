"""Runs slices, joins, pads and reshapes on padded arrays, so that the true elements start at index 0 again."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxshape.analysis.sizes import Shape, Size, known_equal
from jaxshape.ir.indexing import Window, indexing
from jaxshape.shapes.padding.interpreter import Padding, Site, padded, positions, select_along, take_along


@padded("device_put")
def device_put(site: Site) -> Any:
    if any(device is not None for device in site["devices"]):
        site.refuse("places a padded array")
    return site.bind()


@padded("tile")
def tile(site: Site) -> Any:
    (x,), varying = site.operands, site.varying()
    capacity = site.padding.capacity(site.result_shape())
    for axis in varying:
        if site["reps"][axis] != 1:
            period = jnp.maximum(site.padding.extent(site.shape()[axis]), 1)
            x = take_along(axis, x, lax.rem(positions(capacity[axis]), period.astype(jnp.int32)))
    return site.bind(x, reps=tuple(1 if axis in varying else n for axis, n in enumerate(site["reps"])))


@padded("concatenate")
def concatenate(site: Site) -> Any:
    """Concatenates the padded operands, and gathers to close the gaps that their padding leaves."""
    axis, padding, (joined,) = site["dimension"], site.padding, site.bind()
    sizes = [site.shape(i)[axis] for i in range(len(site.operands) - 1)]
    if not any(map(padding.varies, sizes)):
        return joined
    sources = targets = positions(joined.shape[axis])
    for size, end in zip(sizes, itertools.accumulate(sizes), strict=True):
        if padding.varies(size):
            sources += jnp.where(targets >= padding.extent(end), padding.capacity(size) - padding.extent(size), 0)
    return take_along(axis, joined, sources)


@padded("slice", "split", "rev")
def strided(site: Site) -> Any:
    """Reads position `stride * i + offset` of the operand along each axis, by the index table and the true sizes."""
    results, padding = [site.operands[0]] * len(site.node.avals), site.padding
    for index in indexing(site.node).indices:
        for place, axis in enumerate(index.results):
            if axis is not None and (window := next(iter(index.windows), None)):
                count = padding.capacity(site.result_shape(place)[axis])
                results[place] = _strided(padding, results[place], axis, window, count)
    return results


def _strided(padding: Padding, x: Array, axis: int, window: Window, count: int) -> Array:
    first, step = padding.extent(window.offset), padding.extent(window.stride)
    if padding.varies(window.offset) or padding.varies(window.stride) or count == 0:
        return take_along(axis, x, first + step * positions(count))
    return lax.rev(x, [axis]) if step < 0 else lax.slice_in_dim(x, first, first + step * (count - 1) + 1, step, axis)


@padded("pad")
def pad_operand(site: Site) -> Any:
    if any(site.padding.varies(interior) for _, _, interior in site["padding_config"]):
        site.refuse("puts a varying number of elements between others")
    return pad(site.padding, site.operands[0], site.shape(), site.operands[1], site["padding_config"])


def pad(padding: Padding, x: Array, shape: Shape, fill: Any, config: Sequence[Sequence[Size]]) -> Array:
    """`lax.pad` of a padded array whose true shape is `shape`."""
    x = padding.mask(x, shape, [axis for axis, widths in enumerate(config) if any(w != 0 for w in widths)], fill)
    full = padding.capacity(tuple(map(tuple, config)))
    shifted = [axis for axis, (low, _, _) in enumerate(config) if padding.varies(low)]
    x = lax.pad(x, fill, [(0, 0, widths[2]) if axis in shifted else widths for axis, widths in enumerate(full)])
    for axis in shifted:
        sources = positions(x.shape[axis] + full[axis][0] + full[axis][1]) - padding.extent(config[axis][0])
        x = select_along(axis, (sources >= 0) & (sources < x.shape[axis]), take_along(axis, x, sources), fill)
    return x


@padded("reshape")
def reshape(site: Site) -> Any:
    """Reshapes a padded array.

    If a padded axis is merged or split and is not the first of its group, a gather closes the gaps.
    """
    (x,), padding, source, target = site.operands, site.padding, site.shape(), site.result_shape()
    if site["dimensions"] is not None:
        x, source = lax.transpose(x, site["dimensions"]), [source[axis] for axis in site["dimensions"]]
    if x.size == 0:
        return lax.reshape(x, padding.capacity(target))
    groups = list(_groups(source, target))
    x = lax.reshape(x, [padding.capacity(math.prod(before)) for before, _ in groups])
    for axis, (before, after) in enumerate(groups):
        if any(map(padding.varies, [*before[1:], *after[1:]])):
            true_index = _change_radix(positions(x.shape[axis]), after, padding.capacity, padding.extent)
            x = take_along(axis, x, _change_radix(true_index, before, padding.extent, padding.capacity))
    return lax.reshape(x, padding.capacity(target))


def _groups(source: Shape, target: Shape) -> Iterator[tuple[Shape, Shape]]:
    """Cuts a reshape into the shortest runs of axes that hold the same elements before and after."""
    before, after = ([size for size in shape if size != 1] for shape in (source, target))
    while before or after:
        ends = itertools.product(range(1, len(before)), range(1, len(after)))
        cuts = ((i, j) for i, j in ends if known_equal(math.prod(before[:i]), math.prod(after[:j])))
        i, j = next(cuts, (len(before), len(after)))
        yield before[:i], after[:j]
        before, after = before[i:], after[j:]


def _change_radix(index: Array, shape: Shape, old: Any, new: Any) -> Array:
    """Converts flat indices into `shape` from one layout to another.

    `old` and `new` give the true or the padded value of a size.
    """
    result, stride = jnp.zeros_like(index), 1
    for size in reversed(shape[1:]):
        index, digit = jnp.divmod(index, jnp.maximum(old(size), 1))
        result, stride = result + digit * stride, stride * new(size)
    return result + index * stride
