"""Recognizes trips that each read another part of one array, however they were cut from it."""

from collections.abc import Container, Sequence
from typing import NamedTuple

from jax import lax

from jaxshape.ir.graph import Node, result_p
from jaxshape.passes.reroll.labels import offsets
from jaxshape.passes.reroll.loop import Column, is_invariant


class Windows(NamedTuple):
    array: Node
    starts: Sequence[tuple[int, ...]]  # for each trip
    sizes: tuple[int, ...]


class _Window(NamedTuple):
    array: Node
    start: tuple[int, ...]
    sizes: tuple[int, ...]


def windows_of(column: Column, inside: Container[Node]) -> Windows | None:
    """None unless all are parts of one size of one array, which is not made `inside` the loop."""
    first = _window(column[0])
    if first is None or first.array in inside or is_invariant(column):
        return None
    starts = []
    for window in map(_window, column):
        if window is None or window.array is not first.array or window.sizes != first.sizes:
            return None
        starts.append(window.start)
    return Windows(first.array, starts, first.sizes)


def _window(node: Node) -> _Window | None:
    """The part of an array that a node holds, leaving aside axes of size 1."""
    window = _cut(node.inputs[0] if node.primitive is lax.squeeze_p else node)
    # The gradient of a long concatenation is a tree of splits.
    while window and window.array.producer.primitive is lax.split_p and (outer := _cut(window.array)):
        start = tuple(a + b for a, b in zip(outer.start, window.start, strict=True))
        window = _Window(outer.array, start, window.sizes)
    return window


def _cut(node: Node) -> _Window | None:
    if node.primitive is lax.slice_p and (start := offsets(node)) is not None:
        return _Window(node.inputs[0], start, node.shape)
    whole = node.producer
    if node.primitive is not result_p or whole.primitive.name not in ("split", "unstack"):
        return None
    array, axis = whole.inputs[0], whole.axis
    if not all(type(size) is int for size in array.shape):
        return None
    is_split = whole.primitive is lax.split_p
    first, size = (sum(whole.sizes[: node.index]), node.shape[axis]) if is_split else (node.index, 1)
    start = tuple(int(first) if x == axis else 0 for x in range(array.ndim))
    return _Window(array, start, (*array.shape[:axis], size, *array.shape[axis + 1 :]))
