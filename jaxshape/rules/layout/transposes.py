"""Transposes that XLA's CPU backend carries out, though the work around them could read the arrays as they lie."""

import itertools
from collections import Counter
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxshape.analysis.parts import bind
from jaxshape.analysis.sizes import is_static
from jaxshape.ir.graph import Node, ancestors
from jaxshape.ir.properties import ELEMENTWISE, is_broadcast, other_axes
from jaxshape.rewrite.rule import rule
from jaxshape.rewrite.values import Value
from jaxshape.rules.backend import Limits, cpu_lowering

MIN_ELEMENTS = 64 * 64
_FLOAT = np.dtype("float32")
_MIN_ENTRIES = 128 * 128
_MIN_COLUMNS = 16  # XLA sums down fewer at half the speed
_MAX_REGION = 64  # operations, so that a long chain is not searched from each of its readers


@rule(
    lax.dot_general_p,
    stage="last",
    platforms=["cpu"],
    fires=(lambda a, v: a.T @ v, "f32[80, 64]", "f32[80]"),
    skips=(lambda a, b: a.T @ b, "f32[80, 64]", "f32[80, 64]"),
)
def multiply_vector_untransposed(product: Value) -> Any:
    """Aᵀv contracts the first axis of A. XLA would write out Aᵀ, in a loop at every step, for one pass over it."""
    inner, batch = product.dimension_numbers
    if len(inner[0]) != 1 or not all(is_static(x.shape) for x in product.inputs):
        return None
    for side, matrix in enumerate(product.inputs):
        other, axis = product.inputs[1 - side], inner[side][0]
        is_transposed = matrix.primitive is lax.transpose_p and tuple(matrix.permutation) == (1, 0)
        is_large = matrix.size >= MIN_ELEMENTS and min(matrix.shape) >= _MIN_COLUMNS
        if is_transposed and is_large and other.size == matrix.shape[axis]:
            order = 1 - 2 * side
            numbers = ((1 - axis,), inner[1 - side])[::order], batch
            operands = (matrix.inputs[0], other)[::order]
            return lax.dot_general_p.bind(*operands, **{**product.params, "dimension_numbers": numbers})


@cpu_lowering(
    lax.dot_general_p,
    numerics="real",
    stage="last",
    fires=(lambda a, b: a.T @ b, "f32[512, 256]", "f32[512, 4]"),
    skips=(lambda a, b: a @ b, "f32[256, 512]", "f32[512, 4]"),
)
def multiply_thin_untransposed(product: Value, limits: Limits) -> Any:
    """AᵀB = (BᵀA)ᵀ. For a thin B this transposes little, and XLA's fast kernel reads A as it lies."""
    (left, right), ((axes, others), batch) = product.inputs, product.dimension_numbers
    if product.ndim != 2 or batch[0] or left.ndim != right.ndim or {left.dtype, right.dtype, product.dtype} != {_FLOAT}:
        return None
    rows, columns = product.shape
    if left.primitive is lax.transpose_p:
        left, axes = left.inputs[0], [left.permutation[axis] for axis in axes]
    is_thin = 1 < columns <= min(limits["thin_product_columns"], rows / 16, right.size / columns / 8)
    if left.ndim - 1 not in axes and is_thin and left.size >= limits["thin_product_min_size"]:
        thin = right.transpose(*other_axes(right.ndim, others), *(others[at] for at in np.argsort(axes)))
        thin = lax.optimization_barrier(thin.reshape(columns, -1))  # or XLA undoes it
        return lax.optimization_barrier(lax.dot(thin, left.reshape(-1, rows), precision=product.precision)).T


@rule(
    lax.transpose_p,
    lax.reduce_sum_p,
    platforms=["cpu"],
    fires=(lambda a, v: jnp.where(v > 0, a.T, v).T * a, "f32[160, 128]", "f32[160]"),
    skips=(lambda a, b: (a.T * b).T, "f32[160, 128]", "f32[128, 160]"),
)
def cancel_transposes_around_entries(reader: Value) -> Any:
    """f(aᵀ, bᵀ)ᵀ = f(a, b), where f works entry by entry, and a sum needs no transposes either.

    Jacobians and `vmap` leave many such.
    """
    (end,) = reader.node.inputs
    region = _entrywise_region(end) if is_static(end.shape) and end.size >= _MIN_ENTRIES else []
    reads = Counter([end, *(operand for node in region for operand in node.inputs)])
    leaves = [x for x in reads if x not in region]
    whole = [x for x in leaves if x.shape == end.shape and not is_broadcast(x)]
    orders: set[Any] = {x.params.get("permutation") for x in whole}
    if not region or len(orders) != 1 or None in orders or any(reader.view(x).uses != reads[x] for x in region):
        return None
    (permutation,) = orders
    back = np.argsort(permutation).tolist()
    if reader.primitive is lax.transpose_p and list(reader.permutation) != back:
        return None
    if not reader.ndim and any(reader.view(x).uses > reads[x] for x in whole):
        return None  # as for the norm of a gradient, which is transposed anyway
    minor = back[-1]
    if reader.primitive is lax.reduce_sum_p and minor not in reader.axes and end.shape[minor] < _MIN_COLUMNS:
        return None
    values = {x: reader.view(x).transpose(back if x.ndim else ()) for x in leaves if x not in whole}
    values |= {x: reader.view(x.inputs[0]) for x in whole}
    for node in region:
        (values[node],) = bind(node, [values[x] for x in node.inputs])
    if reader.primitive is lax.transpose_p:
        return values[end]
    kept = [source for axis, source in enumerate(permutation) if axis not in reader.axes]
    total = lax.reduce_sum(values[end], sorted(set(permutation).difference(kept)))
    return total.transpose([sorted(kept).index(source) for source in kept])


def _entrywise_region(end: Node) -> list[Node]:
    seen = itertools.count()
    is_outside = lambda x: x.primitive not in ELEMENTWISE or x.shape != end.shape or next(seen) > _MAX_REGION
    return ancestors([end], is_outside)
