"""Sums of symmetric and antisymmetric matrices, such as the forces between all pairs of points."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxshape.analysis.symmetry import symmetry_of
from jaxshape.backends.cpu.layout.axes import is_worth_splitting
from jaxshape.backends.cpu.lowering import Limits, cpu_lowering
from jaxshape.rewrite.values import Value


def _net_pull(x: Array) -> Array:
    pull = jnp.tanh(x[:, None] - x)
    return pull.sum(1) - pull.sum(0)


@cpu_lowering(
    lax.reduce_sum_p,
    family="layout",
    numerics="real",
    fires=(_net_pull, "f32[128]"),
    skips=(lambda x: jnp.exp(x[:, None] - x).sum(0), "f32[128]"),
)
def column_sums_from_row_sums(total: Value, limits: Limits) -> Any:
    """Takes the column sums of a symmetric matrix from its row sums, which are faster.

    For an antisymmetric one they are negated.
    """
    (x,) = total.inputs
    if tuple(total.axes) != (0,) or x.size < limits["short_axis_min_size"]:
        return None
    # With a third axis, rows are the slower way to sum, unless that axis is split.
    is_matrix = x.ndim == 2 or (x.ndim == 3 and is_worth_splitting(total, x, limits))
    if is_matrix and (symmetry := symmetry_of(x.node)) and symmetry.axes == {0, 1}:
        sign = symmetry.sign
        if x.primitive is lax.neg_p:  # as in the gradient of `a - b`, which sums the rows of its operand too
            x, sign = x.inputs[0], -sign
        rows = lax.reduce_sum(x, (1,))
        return rows if sign > 0 else -rows
