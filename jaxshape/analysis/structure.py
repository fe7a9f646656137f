"""What is known of an array from the way it was built: where its axes come from, and along which it repeats itself."""

import numpy as np
from jax import lax

from jaxshape import compat
from jaxshape.analysis.cached import analysis
from jaxshape.ir.graph import Node
from jaxshape.ir.properties import ELEMENTWISE, is_plain_reshape, other_axes


def is_numeric(node: Node) -> bool:
    return compat.is_numeric(node.aval)


def long_axes(node: Node) -> list[int]:
    """Those of a size other than 1."""
    return [axis for axis, size in enumerate(node.shape) if size != 1]


def carried_axes(node: Node) -> dict[int, int] | None:
    """Where a broadcast or a transposition puts each axis of its operand, other than those of size 1."""
    if node.primitive is lax.broadcast_in_dim_p:
        places = node.broadcast_dimensions
    elif node.primitive is lax.transpose_p:
        places = np.argsort(node.permutation)
    else:
        return None
    return {axis: int(place) for axis, place in enumerate(places) if node.inputs[0].shape[axis] != 1}


def kept_axes(node: Node) -> dict[int, int] | None:
    """The same as `carried_axes`, and for a change of shape that only adds or drops axes of size 1 too."""
    if not is_plain_reshape(node):
        return carried_axes(node)
    old, new = long_axes(node.inputs[0]), long_axes(node)
    is_kept = [node.inputs[0].shape[axis] for axis in old] == [node.shape[axis] for axis in new]
    return dict(zip(old, new, strict=True)) if is_kept else None


def product_places(product: Node, side: int) -> dict[int, int]:
    """Where a product puts the axes of one operand that it does not sum over."""
    inner, batch = product.dimension_numbers
    free = other_axes(product.inputs[side].ndim, inner[side], batch[side])
    first = product.ndim - len(free) if side else len(batch[side])
    return {**{axis: at for at, axis in enumerate(batch[side])}, **{axis: first + at for at, axis in enumerate(free)}}


def viewed(node: Node) -> tuple[Node, dict[int, int]]:
    """What lies behind any broadcasts and transpositions, and where its axes of a size other than 1 end up."""
    places = {axis: axis for axis in long_axes(node)}
    while (carried := carried_axes(node)) is not None:
        node, places = node.inputs[0], {axis: places[place] for axis, place in carried.items()}
    return node, places


@analysis
def varying_axes(node: Node) -> frozenset[int]:
    """The axes along which the elements may differ."""
    if not compat.is_array(node.aval):
        return frozenset()
    axes = frozenset(long_axes(node))
    if node.primitive is lax.iota_p:
        return axes & {node.dimension}
    if (carried := carried_axes(node)) is not None:
        return frozenset(carried[axis] for axis in varying_axes(node.inputs[0]))
    if node.primitive in ELEMENTWISE or node.primitive.name == "tile":
        return frozenset().union(*map(varying_axes, node.inputs))
    return axes


def squared_operand(node: Node) -> Node | None:
    is_product = node.primitive is lax.mul_p and node.inputs[0] is node.inputs[1]
    is_power = node.primitive is lax.square_p or (node.primitive is lax.integer_pow_p and node.y == 2)
    return node.inputs[0] if is_product or is_power else None


def matrix_factors(node: Node) -> list[tuple[Node, bool]] | None:
    """The operands of a product of (stacks of) matrices, each with whether it enters transposed."""
    if node.primitive is not lax.dot_general_p or node.ndim < 2:
        return None
    (inner, batch), leading = node.dimension_numbers, tuple(range(node.ndim - 2))
    if any(x.ndim != node.ndim for x in node.inputs) or len(inner[0]) != 1 or set(map(tuple, batch)) != {leading}:
        return None
    return [(node.inputs[0], inner[0][0] == node.ndim - 2), (node.inputs[1], inner[1][0] == node.ndim - 1)]


def kronecker_factors(node: Node) -> list[tuple[Node, dict[int, int]]] | None:
    """The two square factors of a Kronecker product, each with the places of its axes in the product."""
    if node.primitive is not lax.reshape_p or node.dimensions is not None:
        return None
    (product, places), batch = viewed(node.inputs[0]), node.ndim - 2
    shape = node.inputs[0].shape
    if product.primitive is not lax.mul_p or shape[:-4] != node.shape[:-2] or shape[-4:-2] != shape[-2:]:
        return None
    views = [viewed(x) for x in product.inputs]
    views = [(x, {axis: places[place] for axis, place in carried.items()}) for x, carried in views]
    spans = [{place - batch for place in carried.values() if place >= batch} for _, carried in views]
    if spans == [{1, 3}, {0, 2}]:
        views.reverse()
    elif spans != [{0, 2}, {1, 3}]:
        return None
    in_matrix = lambda place: place if place < batch else batch + (place - batch) // 2
    return [(x, {axis: in_matrix(place) for axis, place in carried.items()}) for x, carried in views]
