"""Matrices that are likely to be positive definite, by the way they were built."""

import numpy as np
from jax import lax

from jaxshape.analysis.cached import analysis
from jaxshape.analysis.constants import uniform_value
from jaxshape.analysis.sizes import known_at_most
from jaxshape.analysis.structure import is_diagonal, is_numeric, varying_axes
from jaxshape.analysis.symmetry import is_congruence, is_even_power, is_symmetric, product_sides
from jaxshape.ir.graph import Node, constant_p
from jaxshape.ir.properties import ELEMENTWISE, VIEWS, named

_NEVER_NEGATIVE = named("abs cosh exp exp2 iota logistic rsqrt sqrt")
_KEEPS_SIGN = VIEWS | named("add concatenate convert_element_type div integer_pow log1p min mul pad pow reduce_sum")
_JITTER = 100  # a ridge of fewer rounding errors may not make a kernel definite


def looks_definite(node: Node) -> bool:
    """Whether a real matrix is likely to be positive definite. It is a guess, so a wrong one must cost only time."""
    return _is_semidefinite(node) and _has_regular_term(node)


@analysis
def _has_regular_term(node: Node) -> bool:
    """Whether some term has full rank, as a ridge above rounding or a Gram matrix of enough vectors does."""
    if not is_numeric(node) or node.ndim != 2:
        return False
    if node.primitive is lax.mul_p and any(_is_jitter(x) for x in node.inputs):
        return False
    if node.primitive in (lax.add_p, lax.mul_p, lax.div_p, lax.transpose_p):
        return any(map(_has_regular_term, node.inputs))
    if sides := product_sides(node):
        return known_at_most(node.shape[0], sides[0][0].shape[sides[0][1]])
    return is_diagonal(node)


def _is_jitter(node: Node) -> bool:
    """Whether it is a constant so small that rounding may undo it as a ridge."""
    value = uniform_value(node)
    return value is not None and node.dtype.kind == "f" and value < _JITTER * np.finfo(node.dtype).eps


@analysis
def _is_semidefinite(node: Node) -> bool:
    """Whether it is symmetric, and made of Gram matrices, exponential kernels and ridges with no negative weight."""
    if not is_numeric(node) or node.ndim != 2 or not is_symmetric(node):
        return False
    primitive, operands = node.primitive, node.inputs
    if is_diagonal(node):
        return _is_nonnegative(node)
    if primitive is lax.dot_general_p:
        return is_congruence(node, _is_semidefinite, _is_nonnegative)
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
    if primitive in _NEVER_NEGATIVE or is_even_power(node):
        return True
    if primitive is lax.max_p:
        return any(map(_is_nonnegative, operands))
    if primitive is lax.select_n_p:
        return all(map(_is_nonnegative, operands[1:]))
    return node.dtype == bool or (primitive in _KEEPS_SIGN and all(map(_is_nonnegative, operands)))


@analysis
def _is_symmetrized(node: Node) -> bool:
    """Whether it is made from a matrix and its transpose, as `a + a.T` is. `exp` of that is no kernel matrix."""
    if node.primitive is lax.transpose_p:
        return len(varying_axes(node)) > 1
    return node.primitive in ELEMENTWISE and any(map(_is_symmetrized, node.inputs))
