"""A product of two factors as an einsum, whichever way it is written."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxshape.ir.graph import Node
from jaxshape.ir.properties import is_broadcast


class Product(NamedTuple):
    """Indices are integers."""

    factors: list[Node]
    indices: list[list[int]]
    result: list[int]
    params: dict[str, Any]

    def of(self, factors: Sequence[Any], indices: Sequence[Sequence[int]] | None = None) -> Any:
        """The same product of other factors."""
        pairs = zip(factors, indices or self.indices, strict=True)
        return jnp.einsum(*(part for pair in pairs for part in pair), self.result, **self.params)

    def summed(self, stacked: Sequence[Any]) -> Any:
        """The sum of the products of the factors' rows."""
        row = max([-1, *self.indices[0], *self.indices[1]]) + 1
        return self.of(stacked, [[row, *indices] for indices in self.indices])


def as_product(node: Node) -> Product | None:
    """A `dot_general` or an outer product of floating-point arrays, perhaps transposed."""
    if not jnp.issubdtype(node.dtype, jnp.inexact):
        return None
    order = list(range(node.ndim))
    while node.primitive is lax.transpose_p:
        node, order = node.inputs[0], [int(node.permutation[axis]) for axis in order]
    if node.primitive is lax.mul_p:
        (left, rows), (right, columns) = (_unstretched(factor, node) for factor in node.inputs)
        is_outer = {*rows, *columns} >= set(order) and not any(set(x) >= set(order) for x in (rows, columns))
        return Product([left, right], [rows, columns], order, {"precision": "highest"}) if is_outer else None
    if node.primitive is lax.dot_general_p and node.inputs[0].dtype == node.inputs[1].dtype:
        (left, right), (inner, batch) = node.inputs, node.dimension_numbers
        shared = dict(zip((*inner[1], *batch[1]), map(int, (*inner[0], *batch[0])), strict=True))
        indices = [list(range(left.ndim)), [shared.get(axis, left.ndim + axis) for axis in range(right.ndim)]]
        result = [*map(int, batch[0]), *(index for axes in indices for index in axes if index not in shared.values())]
        params = {"precision": node.precision, "preferred_element_type": node.dtype}
        (left, rows), (right, columns) = map(_untransposed, node.inputs, indices)
        return Product([left, right], [rows, columns], [result[axis] for axis in order], params)
    return None


def _untransposed(factor: Node, indices: list[int]) -> tuple[Node, list[int]]:
    if factor.primitive is lax.transpose_p:
        return factor.inputs[0], [indices[factor.permutation.index(axis)] for axis in range(factor.ndim)]
    return factor, indices


def _unstretched(factor: Node, product: Node) -> tuple[Node, list[int]]:
    """A factor before it was broadcast, and its indices: the product's axes, or spare ones where it has size 1."""
    axes = list(range(factor.ndim))
    if is_broadcast(factor):
        factor, axes = factor.inputs[0], list(map(int, factor.broadcast_dimensions))
    sizes = zip(axes, factor.shape, strict=True)
    return factor, [axis if size == product.shape[axis] else product.ndim + axis for axis, size in sizes]
