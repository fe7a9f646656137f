"""Transposes that XLA's CPU backend carries out, though the product after them could read the matrix as it lies."""

from typing import Any

from jax import lax

from jaxshape.analysis.sizes import is_static
from jaxshape.rewrite.rule import rule
from jaxshape.rewrite.values import Value

MIN_ELEMENTS = 64 * 64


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
    if batch[0] or len(inner[0]) != 1 or not all(is_static(x.shape) for x in product.inputs):
        return None
    for side, matrix in enumerate(product.inputs):
        other, axis = product.inputs[1 - side], inner[side][0]
        is_transposed = matrix.primitive is lax.transpose_p and tuple(matrix.permutation) == (1, 0)
        if is_transposed and matrix.size >= MIN_ELEMENTS and other.size == matrix.shape[axis]:
            order = 1 - 2 * side
            numbers = ((1 - axis,), inner[1 - side])[::order], batch
            operands = (matrix.inputs[0], other)[::order]
            return lax.dot_general_p.bind(*operands, **{**product.params, "dimension_numbers": numbers})
