"""Sums over a triangle: products with a triangle of ones, and sums of what it masks."""

from collections.abc import Iterator
from itertools import zip_longest
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxshape.analysis.cached import analysis
from jaxshape.analysis.constants import uniform_value
from jaxshape.analysis.factors import Factor, factors, product_of
from jaxshape.analysis.progressions import progression
from jaxshape.analysis.structure import product_places, viewed
from jaxshape.ir.graph import Node, constant_p
from jaxshape.kernels.keys import has_keys, widened
from jaxshape.rewrite.values import Value
from jaxshape.rules.backend import Limits, cpu_lowering


class Triangle(NamedTuple):
    """A matrix that is one where `column - row <= offset` if `is_lower`, or `>= offset` if not, and else zero."""

    is_lower: bool
    offset: int

    def transposed(self) -> "Triangle":
        return Triangle(not self.is_lower, -self.offset)

    def complement(self) -> "Triangle":
        return Triangle(not self.is_lower, self.offset + (1 if self.is_lower else -1))


def _comparison(node: Node) -> Triangle | None:
    name = node.primitive.name
    larger, smaller = map(progression, node.inputs if name in ("ge", "gt") else node.inputs[::-1])
    if larger is None or smaller is None:
        return None
    steps = tuple(a - b for a, b in zip_longest(larger.steps, smaller.steps, fillvalue=0))
    lower = Triangle(True, larger.start - smaller.start - (name in ("gt", "lt")))
    return lower if steps == (1, -1) else lower.transposed() if steps == (-1, 1) else None


def _stored(matrix: np.ndarray) -> Triangle | None:
    for is_lower, ones in ((True, matrix), (False, matrix.T)):
        if ones[-1, 0] == 1 and ones[0, -1] == 0:
            for offset in (0, -1):
                if np.array_equal(ones, np.tri(len(ones), ones.shape[1], offset, bool)):
                    return Triangle(is_lower, offset if is_lower else -offset)
    return None


@analysis
def _triangle(node: Node) -> Triangle | None:
    name = node.primitive.name
    if len(getattr(node.aval, "shape", ())) != 2 or not has_keys(node.dtype) or node.size == 0:
        return None
    if node.primitive is constant_p:
        return _stored(np.asarray(node.value))
    if name in ("ge", "gt", "le", "lt"):
        return _comparison(node)
    if name not in ("convert_element_type", "transpose", "select_n") or not (inner := _triangle(node.inputs[0])):
        return None
    if name == "select_n":
        return {(0, 1): inner, (1, 0): inner.complement()}.get(tuple(map(uniform_value, node.inputs[1:])))
    return inner.transposed() if name == "transpose" and tuple(node.permutation) == (1, 0) else inner


@cpu_lowering(
    lax.dot_general_p,
    lax.reduce_sum_p,
    numerics="real",
    stage="main",
    fires=(lambda x: jnp.tril(jnp.ones((512, 512))) @ x, "f32[512, 4]"),
    skips=(lambda x: jnp.tril(x @ x.T) @ x, "f32[512, 4]"),
)
def triangle_product_as_running_sum(total: Value, limits: Limits) -> Any:
    """`tril(ones) @ x` is `cumsum(x)`: from either side, for either triangle and any diagonal, with weights on its
    rows and columns, and written as a masked sum."""
    if not has_keys(total.dtype) or not all(_fits(x, total) for x in total.inputs):
        return None
    for terms, length in _terms(total):
        masks = [x for x in terms if _triangle(x.node) or x.node.dtype == np.bool_]
        if len(masks) != 1 or not (found := _summed_triangle(masks[0], total.ndim, limits)):
            continue
        (triangle, row), summed = found, total.ndim
        inner = [x for x in terms if x is not masks[0] and summed in x.axes]
        outer = [x for x in terms if summed not in x.axes and uniform_value(x.node) != 1]
        rows = total.shape[row]
        has_empty_row = triangle.offset < 0 if triangle.is_lower else rows + triangle.offset > length
        if any(row in x.axes for x in inner) or (outer and has_empty_row):  # whose weight may be infinite
            continue
        x, weights = (product_of(some, total, summed + 1, widened(total.dtype)) for some in (inner, outer))
        x = jnp.broadcast_to(x, (*x.shape[:-1], length)).swapaxes(row, summed)[..., 0]
        return jnp.broadcast_to(_times(triangle, rows, x, row) * weights[..., 0], total.shape).astype(total.dtype)


def _summed_triangle(mask: Factor, summed: int, limits: Limits) -> tuple[Triangle, int] | None:
    """The triangle with its columns on the summed axis, and the axis of its rows."""
    triangle = _triangle(mask.node)
    if not triangle or mask.flipped or min(mask.node.shape) < limits["running_sum_min_length"]:
        return None
    if summed not in mask.axes or (mask.is_inverted and mask.node.dtype != np.bool_):
        return None
    triangle = triangle.complement() if mask.is_inverted else triangle
    return (triangle if mask.places[1] == summed else triangle.transposed()), min(mask.axes)


def _fits(operand: Value, total: Value) -> bool:
    """Whether a product takes the operand as it is."""
    return operand.dtype == total.dtype or _triangle(operand) is not None


def _terms(total: Value) -> Iterator[tuple[list[Factor], int]]:
    """Ways to write what is summed as a product, on the axes of the result and then the summed one, with its length."""
    is_mask = lambda node: _triangle(viewed(node)[0]) is not None
    if total.primitive is lax.reduce_sum_p and len(total.axes) == 1:
        (x,), (axis,) = total.inputs, total.axes
        order = {other: other - (other > axis) for other in range(x.ndim)} | {axis: total.ndim}
        yield factors(Factor(x.node, order), is_mask), x.shape[axis]
    elif total.primitive is lax.dot_general_p and len(total.dimension_numbers[0][0]) == 1:
        inner = [axis for (axis,) in total.dimension_numbers[0]]
        places = [product_places(total.node, side) | {axis: total.ndim} for side, axis in enumerate(inner)]
        sides = [Factor(x.node, at) for x, at in zip(total.inputs, places, strict=True)]
        for matrix, other in (sides, sides[::-1]):
            yield [*factors(matrix, is_mask), other], total.inputs[0].shape[inner[0]]


def _times(triangle: Triangle, rows: int, x: Any, axis: int) -> Any:
    """Row `i` sums up to, or from, entry `i + offset`. Zeros stand for the entries outside `x`."""
    length = x.shape[axis]
    offset = min(max(triangle.offset, -rows), length)
    before, after = max(-offset, 0), max(rows + offset - length, 0)
    if before or after:
        x = jnp.pad(x, [(before, after) if other == axis else (0, 0) for other in range(x.ndim)])
    sums = lax.cumsum(x, axis, reverse=not triangle.is_lower)
    return lax.slice_in_dim(sums, offset + before, offset + before + rows, axis=axis)
