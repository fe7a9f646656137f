"""Values that are a block of a larger array, at a known place, however they were cut from it."""

from typing import NamedTuple

from jax import lax

from jaxshape.analysis.sizes import is_static
from jaxshape.ir.graph import Node
from jaxshape.ir.properties import is_broadcast, is_plain_reshape


class Block(NamedTuple):
    array: Node
    start: tuple[int, ...]
    sizes: tuple[int, ...]


def cut_of(node: Node) -> Block | None:
    """The block of a larger array that the node holds, perhaps reshaped. None if it is no such block."""
    while (is_plain_reshape(node) or is_broadcast(node)) and node.size == node.inputs[0].size:
        node = node.inputs[0]
    cut = _direct_cut(node)
    # The gradient of a long concatenation is a tree of splits.
    while cut and cut.array.producer.primitive is lax.split_p and (outer := _direct_cut(cut.array)):
        cut = Block(outer.array, tuple(a + b for a, b in zip(outer.start, cut.start, strict=True)), cut.sizes)
    return cut


def row_of(node: Node) -> tuple[Node, int] | None:
    """The array of which the node holds one whole row, perhaps reshaped, and the number of that row."""
    cut = cut_of(node)
    return (cut.array, cut.start[0]) if cut and cut.sizes == (1, *cut.array.shape[1:]) else None


def _direct_cut(node: Node) -> Block | None:
    cutting = node.producer
    if node.has_results or cutting.primitive.name not in ("slice", "split", "unstack"):
        return None
    (array,) = cutting.inputs
    if cutting.primitive is lax.slice_p:
        start, sizes = tuple(node.start_indices), node.shape
    else:
        axis, is_split = cutting.axis, cutting.primitive is lax.split_p
        first, size = (sum(cutting.sizes[: node.index]), node.shape[axis]) if is_split else (node.index, 1)
        start = tuple(first if x == axis else 0 for x in range(array.ndim))
        sizes = (*array.shape[:axis], size, *array.shape[axis + 1 :])
    is_dense = set(cutting.params.get("strides") or ()) <= {1}
    if is_dense and is_static((*array.shape, *start, *sizes)):
        return Block(array, tuple(map(int, start)), sizes)
