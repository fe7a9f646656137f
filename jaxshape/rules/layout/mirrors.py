"""Arrays over all pairs of points, which equal their transpose or its negative."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxshape.analysis.cached import analysis
from jaxshape.analysis.constants import uniform_value
from jaxshape.analysis.structure import is_numeric
from jaxshape.ir.graph import Node
from jaxshape.ir.properties import ELEMENTWISE, named
from jaxshape.rewrite.values import Value
from jaxshape.rules.backend import Limits, cpu_lowering
from jaxshape.rules.layout.axes import is_worth_splitting

SYMMETRIC, ANTISYMMETRIC = 1, -1

_ODD = named("neg round sign sin sinh tan tanh asin asinh atan atanh erf cbrt")
_EVEN = named("abs square cos cosh")
_COMMUTATIVE = named("add mul max min eq ne and or xor")
_TELL_ZEROS_APART = named("atan2 atan2pi digamma eq_to le_to lt_to nextafter polygamma pow rsqrt")


def _along(node: Node) -> tuple[Any, int] | None:
    """For an array that repeats one list of points: what stands for the list, and the axis along which it runs."""
    while node.primitive is lax.add_p and uniform_value(node.inputs[1]) == 0 and node.dtype.kind == "i":
        node = node.inputs[0]  # `eye` adds its offset
    if node.primitive is lax.iota_p and node.dimension < 2:
        return (node.dtype, node.shape[node.dimension]), node.dimension
    if node.primitive is lax.broadcast_in_dim_p and node.broadcast_dimensions:
        axis, *others = node.broadcast_dimensions
        return ((node.inputs[0], others), axis) if axis < 2 <= min(others, default=2) else None
    return None


def _are_mirrored(a: Node, b: Node) -> bool:
    x, y = _along(a), _along(b)
    return x is not None and y is not None and x[0] == y[0] and x[1] != y[1]


@analysis
def _parity(node: Node) -> int | None:
    """The sign by which the value changes when its first two axes swap. Without such axes, it is symmetric."""
    if not is_numeric(node):
        return None
    if node.shape[:2] in ((), (1, 1)):
        return SYMMETRIC
    if node.ndim < 2 or node.shape[0] != node.shape[1] or node.dtype.kind == "c":
        return None
    primitive = node.primitive
    if primitive is lax.broadcast_in_dim_p:
        axes = tuple(node.broadcast_dimensions)
        return SYMMETRIC if min(axes, default=2) >= 2 else _parity(node.inputs[0]) if axes[:2] == (0, 1) else None
    if primitive is lax.reduce_sum_p:
        return _parity(node.inputs[0]) if min(node.axes, default=2) >= 2 else None
    if primitive not in ELEMENTWISE:
        return None
    if len(node.inputs) == 2 and _are_mirrored(*node.inputs):
        is_difference = primitive is lax.sub_p and node.dtype.kind == "f"
        return ANTISYMMETRIC if is_difference else SYMMETRIC if primitive in _COMMUTATIVE else None
    signs = [_parity(x) for x in node.inputs]
    if None in signs or any(map(_has_unequal_zeros, _told_apart(node))):
        return None
    if ANTISYMMETRIC not in signs:
        return SYMMETRIC
    if _is_even(node):
        return SYMMETRIC
    if primitive is lax.mul_p or (primitive is lax.div_p and signs[1] == SYMMETRIC):
        return SYMMETRIC if signs[0] == signs[1] else ANTISYMMETRIC
    if primitive is lax.select_n_p and signs[0] == SYMMETRIC:
        cases = zip(node.inputs[1:], signs[1:], strict=True)
        return ANTISYMMETRIC if all(sign == ANTISYMMETRIC or uniform_value(x) == 0 for x, sign in cases) else None
    is_linear = primitive in (lax.add_p, lax.sub_p) and SYMMETRIC not in signs
    return ANTISYMMETRIC if is_linear or primitive in _ODD else None


def _is_even(node: Node) -> bool:
    is_square = node.primitive is lax.mul_p and node.inputs[0] is node.inputs[1]
    return is_square or node.primitive in _EVEN or (node.primitive is lax.integer_pow_p and node.y % 2 == 0)


def _told_apart(node: Node) -> tuple[Node, ...]:
    """The operands in which 0.0 and -0.0 give results that differ by more than that."""
    is_reciprocal = node.primitive is lax.integer_pow_p and node.y < 0 and not _is_even(node)
    if node.primitive is lax.div_p:
        return node.inputs[1:]
    return node.inputs if is_reciprocal or node.primitive in _TELL_ZEROS_APART else ()


@analysis
def _has_unequal_zeros(node: Node) -> bool:
    """Whether 0.0 may face -0.0. `dx * dy` is symmetric, but where `dx` is 0 it has the sign of `dy`."""
    if _is_even(node) or not (parity := _parity(node)):
        return False
    return parity == ANTISYMMETRIC or any(map(_has_unequal_zeros, node.inputs))


def _net_pull(x: Array) -> Array:
    pull = jnp.tanh(x[:, None] - x)
    return pull.sum(1) - pull.sum(0)


@cpu_lowering(
    lax.reduce_sum_p,
    numerics="real",
    stage="early",
    fires=(_net_pull, "f32[128]"),
    skips=(lambda x: jnp.exp(x[:, None] - x).sum(0), "f32[128]"),
)
def column_sums_from_row_sums(total: Value, limits: Limits) -> Any:
    """Action equals reaction: the columns of an antisymmetric matrix sum to minus what its rows do."""
    (x,) = total.inputs
    if tuple(total.axes) != (0,) or x.size < limits["short_axis_min_size"]:
        return None
    # With a third axis, rows are the slower way to sum, unless that axis is split.
    is_matrix = x.ndim == 2 or (x.ndim == 3 and is_worth_splitting(x, (1,), limits))
    if is_matrix and (parity := _parity(x)):
        if x.primitive is lax.neg_p:  # as in the gradient of `a - b`, which sums the rows of its operand too
            x, parity = x.inputs[0], -parity
        rows = lax.reduce_sum(x, (1,))
        return rows if parity > 0 else -rows
