"""Reads and writes of a part of a buffer."""

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxshape.analysis.sizes import is_static
from jaxshape.compat import itemsize
from jaxshape.ir.graph import Node
from jaxshape.ir.properties import UPDATES, scattered_window

_MIN_BUFFER_BYTES = 1024  # a smaller one is copied in the time that an operation takes to start
_MIN_WINDOWS = 4  # in a buffer


def read(buffer: Any, starts: Sequence[Any], sizes: Sequence[int]) -> Any:
    return lax.dynamic_slice(buffer, starts, sizes, allow_negative_indices=False)


def write(buffer: Any, update: Any, starts: Sequence[Any]) -> Any:
    return lax.dynamic_update_slice(buffer, update, starts, allow_negative_indices=False)


def update_place(node: Any) -> int:
    return 1 if node.primitive is lax.dynamic_update_slice_p else 2


def update_of(node: Any) -> Any:
    return node.inputs[update_place(node)]


def is_write(node: Any) -> bool:
    """Whether a node changes a small part of a large buffer, in a way that can be switched off."""
    if node.primitive not in UPDATES or not all(is_static(x.shape) and x.size for x in node.inputs):
        return False
    if node.size * itemsize(node.dtype) < _MIN_BUFFER_BYTES or _MIN_WINDOWS * update_of(node).size > node.size:
        return False
    if node.primitive is lax.dynamic_update_slice_p:  # XLA may clamp a start in its own type
        return max(node.shape) <= np.iinfo(node.inputs[2].dtype).max
    return node.inputs[1].dtype in (np.int32, np.int64)


def writes_between(old: Any, new: Any) -> list[Any]:
    """The writes, in order, that turn one buffer into another. None at all if something else does."""
    chain = []
    while new is not old and is_write(new):
        chain.append(new)
        new = new.inputs[0]
    return chain[::-1] if new is old else []


def droppable_indices(scatter: Any) -> Any:
    """Indices that mean the same under `scatter_dropping`."""
    buffer, indices, updates = scatter.inputs
    if scatter.mode != lax.GatherScatterMode.CLIP:
        return indices
    numbers = scatter.dimension_numbers
    sizes = scattered_window(numbers, buffer.ndim, updates.shape)
    limits = [buffer.shape[axis] - sizes[axis] for axis in numbers.scatter_dims_to_operand_dims]
    return jnp.clip(indices, 0, np.array(limits, indices.dtype))


def scatter_dropping(like: Any, buffer: Any, indices: Any, updates: Any) -> Any:
    """The scatter `like`, on other operands. It writes nothing where an index is -1."""
    relaxed = {"mode": lax.GatherScatterMode.FILL_OR_DROP, "indices_are_sorted": False, "unique_indices": False}
    return like.primitive.bind(buffer, indices, updates, **{**like.params, **relaxed})


def read_like(change: Any, x: Any) -> Any:
    """The entries of `x` that the update of a write goes to. For one that is dropped, any entry."""
    x, update = jnp.broadcast_to(x, change.shape), update_of(change)
    if change.primitive is lax.dynamic_update_slice_p:
        return read(x, change.inputs[2:], update.shape)
    sizes = scattered_window(change.dimension_numbers, x.ndim, update.shape)
    return lax.gather(x, change.inputs[1], lax.GatherDimensionNumbers(*change.dimension_numbers), sizes, mode="clip")


class Window(NamedTuple):
    """What a `dynamic_slice` or a `dynamic_update_slice` reaches."""

    starts: Sequence[Node]
    sizes: tuple[int, ...]
    axes: list[int]  # along which it is smaller than the buffer

    @classmethod
    def of(cls, node: Node) -> "Window":
        whole = node.inputs[0].shape
        sizes = node.shape if node.primitive is lax.dynamic_slice_p else node.inputs[1].shape
        axes = [axis for axis, size in enumerate(sizes) if size != whole[axis]]
        return cls(node.inputs[len(node.inputs) - len(whole) :], sizes, axes)


def stepping(step: Any) -> Any:
    """For the examples of rules: a scan that carries a buffer along some indices."""
    return lambda buffer, at: lax.scan(lambda b, i: (step(b, i), None), buffer, at)[0]


def all_of(conditions: Sequence[Any]) -> Any:
    return functools.reduce(operator.and_, conditions) if conditions else True
