"""A part of a slice along an axis that it shortens, such as `x[1:]`, is read from all of `x` at an offset."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxshape.analysis.sizes import is_static
from jaxshape.ir.graph import Node
from jaxshape.ir.indexing import Index


def offset_indices(node: Node) -> list[Index]:
    """They need the operand whole, so they serve only where it is stored anyway."""
    if node.primitive not in (lax.slice_p, lax.dynamic_slice_p) or not is_static(node.shape + node.inputs[0].shape):
        return []
    shortened = (axis for axis, size in enumerate(node.shape) if 1 < size < node.inputs[0].shape[axis])
    return [Index((None,) * len(node.inputs), (axis,)) for axis in shortened]


def read_at_offset(node: Node, operands: Sequence[Any], axis: int, first: Any, count: int) -> Array:
    """`count` positions of the slice along `axis`, from its position `first` on."""
    whole, *starts = operands
    if node.primitive is lax.slice_p:
        starts, strides = node.start_indices, node.strides or (1,) * node.ndim
    else:
        starts = [nearest_start(x, room - size) for x, room, size in zip(starts, whole.shape, node.shape, strict=True)]
        strides = (1,) * node.ndim
    corner = [jnp.asarray(x + first * strides[at] if at == axis else x, int) for at, x in enumerate(starts)]
    counts = [count if at == axis else size for at, size in enumerate(node.shape)]
    sizes = [max((size - 1) * stride + 1, 0) for size, stride in zip(counts, strides, strict=True)]
    window = lax.dynamic_slice(whole, corner, sizes, allow_negative_indices=False)
    return lax.slice(window, [0] * node.ndim, sizes, strides)


def nearest_start(start: Any, last: Any) -> Array:
    """Where a window really starts, in a type that can hold the sum of two starts."""
    if start.dtype.itemsize < 4:
        start = start.astype(int)
    return jnp.clip(start, 0, last).astype(int)
