"""Products with a triangle of ones."""

from itertools import zip_longest
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxshape.analysis.cached import analysis
from jaxshape.analysis.constants import uniform_value
from jaxshape.analysis.progressions import progression
from jaxshape.ir.graph import Node, constant_p
from jaxshape.kernels.keys import has_keys, is_float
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
    numerics="real",
    stage="main",
    fires=(lambda x: jnp.tril(jnp.ones((512, 512))) @ x, "f32[512, 4]"),
    skips=(lambda x: jnp.tril(x @ x.T) @ x, "f32[512, 4]"),
)
def triangle_product_as_running_sum(product: Value, limits: Limits) -> Any:
    """`tril(ones) @ x` is `cumsum(x)`, from either side, for either triangle and any diagonal."""
    contracted, batch = product.dimension_numbers
    if batch[0] or len(contracted[0]) != 1 or not has_keys(product.dtype) or product.dtype == np.bool_:
        return None
    for side, (matrix, x) in enumerate((product.inputs, product.inputs[::-1])):
        (inner,), (axis,) = contracted[side], contracted[1 - side]
        if x.dtype != product.dtype or min(matrix.shape) < limits["running_sum_min_length"]:
            continue
        if triangle := _triangle(matrix):
            wide = jnp.promote_types(x.dtype, np.float32) if is_float(x.dtype) else x.dtype
            triangle = triangle if inner == 1 else triangle.transposed()
            sums = _times(triangle, matrix.shape[1 - inner], x.astype(wide), axis).astype(x.dtype)
            return jnp.moveaxis(sums, axis, -side)


def _times(triangle: Triangle, rows: int, x: Any, axis: int) -> Any:
    """Row `i` sums up to, or from, entry `i + offset`. Zeros stand for the entries outside `x`."""
    length = x.shape[axis]
    offset = min(max(triangle.offset, -rows), length)
    before, after = max(-offset, 0), max(rows + offset - length, 0)
    if before or after:
        x = jnp.pad(x, [(before, after) if other == axis else (0, 0) for other in range(x.ndim)])
    sums = lax.cumsum(x, axis, reverse=not triangle.is_lower)
    return lax.slice_in_dim(sums, offset + before, offset + before + rows, axis=axis)
