"""Matrices that equal their transposes by construction, up to the rounding of their entries."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jax import lax

from jaxshape.analysis.cached import analysis
from jaxshape.analysis.constants import uniform_value
from jaxshape.analysis.sizes import known_at_most, known_equal
from jaxshape.analysis.structure import carried_axes, envelope, is_numeric, varying_axes, viewed
from jaxshape.ir.graph import Node, constant_p
from jaxshape.ir.properties import ELEMENTWISE, VIEWS, named

_COMMUTATIVE = named("add mul max min")
_EVEN = named("abs square cos cosh")
_ODD = named("neg sin sinh tanh")
_NEVER_NEGATIVE = named("abs cosh exp exp2 iota logistic rsqrt sqrt square")
_KEEPS_SIGN = VIEWS | named("add concatenate convert_element_type div integer_pow log1p min mul pad pow reduce_sum")
_JITTER = 100  # a ridge of fewer rounding errors may not make a kernel definite

_Test = Callable[[Node], bool]


class _Mirror(NamedTuple):
    """Exchanging the two axes multiplies the array by the sign."""

    axes: frozenset[int]
    sign: int = 1


def is_symmetric(node: Node) -> bool:
    """Such as `x.T @ w @ x`, `a + a.T`, a kernel of pairwise differences, and any function of their entries."""
    return _mirror(node) == _Mirror(frozenset([node.ndim - 2, node.ndim - 1]))


def looks_definite(node: Node) -> bool:
    """Whether a real matrix is likely to be positive definite. It is a guess, so a wrong one must cost only time."""
    return _is_semidefinite(node) and _has_regular_term(node)


@analysis
def _has_regular_term(node: Node) -> bool:
    """Such as a ridge that is not lost in rounding, or a Gram matrix of enough vectors."""
    if not is_numeric(node) or node.ndim != 2:
        return False
    if node.primitive is lax.mul_p and any(_is_jitter(x) for x in node.inputs):
        return False
    if node.primitive in (lax.add_p, lax.mul_p, lax.div_p, lax.transpose_p):
        return any(map(_has_regular_term, node.inputs))
    if sides := _sides(node):
        return known_at_most(node.shape[0], sides[0][0].shape[sides[0][1]])
    return _is_diagonal(node)


def _is_jitter(node: Node) -> bool:
    value = uniform_value(node)
    return value is not None and node.dtype.kind == "f" and value < _JITTER * np.finfo(node.dtype).eps


def _is_diagonal(node: Node) -> bool:
    return (zeros := envelope(node)) is not None and zeros.bandwidths == (0, 0)


@analysis
def _is_semidefinite(node: Node) -> bool:
    """Whether it is symmetric, and made of Gram matrices, exponential kernels and ridges with no negative weight."""
    if not is_numeric(node) or node.ndim != 2 or not is_symmetric(node):
        return False
    primitive, operands = node.primitive, node.inputs
    if _is_diagonal(node):
        return _is_nonnegative(node)
    if primitive is lax.dot_general_p:
        return _is_congruence(node, _is_semidefinite, _is_nonnegative)
    if primitive is lax.exp_p:
        return not _is_symmetrized(node)
    if any(x.primitive is lax.exp_p and x.ndim for x in operands) and primitive is lax.mul_p:  # as Matérn's kernel is
        return _is_nonnegative(node) and not _is_symmetrized(node)
    is_scaled = primitive is lax.div_p and not varying_axes(operands[1])
    if is_scaled or primitive in (lax.add_p, lax.mul_p, lax.transpose_p):
        return all(_is_semidefinite(x) if varying_axes(x) else _is_nonnegative(x) for x in operands)
    return False


@analysis
def _is_nonnegative(node: Node) -> bool:
    if not is_numeric(node) or node.dtype.kind == "c":
        return False
    primitive, operands = node.primitive, node.inputs
    if primitive is constant_p:
        return bool(np.all(np.asarray(node.value) >= 0))
    is_square = primitive is lax.mul_p and operands[0] is operands[1]
    if is_square or primitive in _NEVER_NEGATIVE or (primitive is lax.integer_pow_p and node.y % 2 == 0):
        return True
    if primitive is lax.max_p:
        return any(map(_is_nonnegative, operands))
    if primitive is lax.select_n_p:
        return all(map(_is_nonnegative, operands[1:]))
    return node.dtype == bool or (primitive in _KEEPS_SIGN and all(map(_is_nonnegative, operands)))


@analysis
def _is_symmetrized(node: Node) -> bool:
    """Whether its entries come from a matrix and its transpose, and not from pairs of points."""
    if node.primitive is lax.transpose_p:
        return len(varying_axes(node)) > 1
    return node.primitive in ELEMENTWISE and any(map(_is_symmetrized, node.inputs))


@analysis
def _mirror(node: Node) -> _Mirror | None:
    if not is_numeric(node) or node.ndim < 2:
        return None
    if _is_diagonal(node) and node.shape[-1] == node.shape[-2]:
        return _Mirror(frozenset([node.ndim - 2, node.ndim - 1]))
    if node.primitive in ELEMENTWISE:
        return _with_own_reflection(node) or _of_mirrored_operands(node)
    if node.primitive is lax.dot_general_p:
        return _Mirror(frozenset([0, 1])) if _is_congruence(node, is_symmetric, lambda _: True) else None
    places = carried_axes(node)
    if node.primitive is lax.reduce_sum_p:
        kept = [axis for axis in range(node.inputs[0].ndim) if axis not in node.axes]
        places = {axis: place for place, axis in enumerate(kept)}
    if places and (mirror := _mirror(node.inputs[0])) and mirror.axes <= places.keys():
        return mirror._replace(axes=frozenset(places[axis] for axis in mirror.axes))
    return None


def _with_own_reflection(node: Node) -> _Mirror | None:
    """`a + a.T` and `x[:, None] - x`."""
    if node.primitive not in _COMMUTATIVE and node.primitive is not lax.sub_p:
        return None
    (left, here), (right, there) = map(viewed, node.inputs)
    if left is not right:
        return None
    exchanges = {frozenset([here[axis], there[axis]]) for axis in here if here[axis] != there[axis]}
    if len(exchanges) != 1:
        return None
    return _Mirror(exchanges.pop(), -1 if node.primitive is lax.sub_p else 1)


def _of_mirrored_operands(node: Node) -> _Mirror | None:
    if node.primitive is lax.atan2_p:
        return None  # in `dx * dy`, 0.0 may face -0.0, and their angles are a whole turn apart
    mirrors = [_mirror(x) for x in node.inputs]
    axes = next((mirror.axes for mirror in mirrors if mirror), None)
    if axes is None or not known_equal(*(node.shape[axis] for axis in axes)):
        return None
    signs = []
    for operand, mirror in zip(node.inputs, mirrors, strict=True):
        if not (mirror and mirror.axes == axes) and varying_axes(operand) & axes:
            return None
        signs.append(mirror.sign if mirror and mirror.axes == axes else 1)
    if -1 not in signs or node.primitive in _EVEN:
        return _Mirror(axes)
    if node.primitive is lax.integer_pow_p:
        return _Mirror(axes, -1 if node.y % 2 else 1)
    if node.primitive in (lax.mul_p, lax.div_p):
        return _Mirror(axes, signs[0] * signs[1])
    is_odd = node.primitive in _ODD or (node.primitive in (lax.add_p, lax.sub_p) and 1 not in signs)
    return _Mirror(axes, -1) if is_odd else None


def _is_congruence(node: Node, is_weight: _Test, is_scale: _Test) -> bool:
    """Whether the product is `x.T @ w @ x`, where `w` is absent, or a matrix or a scaling that passes its test."""
    sides = _sides(node)
    if sides is None:
        return False
    (left, right), tests = sides, (is_weight, is_scale)
    return right in (left, *_unweighted(*left, *tests)) or left in _unweighted(*right, *tests)


def _sides(node: Node) -> list[tuple[Node, int]] | None:
    """The operands of a product of two matrices, behind any transpositions, each with the axis that is summed."""
    if node.primitive is not lax.dot_general_p or any(x.ndim != 2 for x in (node, *node.inputs)):
        return None
    inner, batch = node.dimension_numbers
    return None if batch[0] else [_untransposed(x, axes[0]) for x, axes in zip(node.inputs, inner, strict=True)]


def _untransposed(matrix: Node, axis: int) -> tuple[Node, int]:
    while matrix.primitive is lax.transpose_p:
        matrix, axis = matrix.inputs[0], matrix.permutation[axis]
    return matrix, axis


def _unweighted(matrix: Node, axis: int, is_weight: _Test, is_scale: _Test) -> list[tuple[Node, int]]:
    """The matrices from which this one comes by applying a weight along `axis`."""
    if (sides := _sides(matrix)) is not None:
        return [sides[1 - axis]] if is_weight(sides[axis][0]) else []
    orders = {lax.mul_p: [matrix.inputs, matrix.inputs[::-1]], lax.div_p: [matrix.inputs]}.get(matrix.primitive, [])
    scaled = (x for x, scale in orders if varying_axes(scale) <= {axis} and is_scale(scale))
    return [_untransposed(x, axis) for x in scaled if x.shape == matrix.shape]
