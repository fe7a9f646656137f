"""Elementwise functions of sparse matrices. If f(0) = 0, then f(diag(d)) = diag(f(d)), and likewise for other masks."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxshape.analysis.cached import analysis
from jaxshape.analysis.constants import uniform_value
from jaxshape.analysis.structure.terms import Factor, Selector, Sum, Term, addends, covering
from jaxshape.ir.graph import Node
from jaxshape.ir.indexing import indexing
from jaxshape.ir.properties import SCATTERS, named
from jaxshape.rules.products.cancellation import are_on_different_diagonals

_JUMPING = named("ceil floor reduce_precision round sign")  # another rounding of the operand could change them by much


@analysis
def sparse_operand(node: Node) -> Node | None:
    """The `x` of a nonlinear, elementwise `f(x)` with `f(0) = 0`, if `x` may be sparse. None for other nodes."""
    found = indexing(node)
    if not found.zeros or found.linear or node.has_results or node.primitive in _JUMPING:
        return None
    arrays = [x for x in node.inputs if uniform_value(x) is None]
    if len(arrays) != 1 or arrays[0].dtype != node.dtype or not jnp.issubdtype(node.dtype, jnp.floating):
        return None
    zeros = {at for at, x in enumerate(node.inputs) if uniform_value(x) in (None, 0)}
    is_elementwise = found.places(node.inputs.index(arrays[0])) == {axis: axis for axis in range(arrays[0].ndim)}
    return arrays[0] if is_elementwise and any(map(zeros.issuperset, found.zeros)) and _has_mask(arrays[0]) else None


@analysis
def _has_mask(node: Node) -> bool:
    """Whether a comparison or a scatter reaches it without a sum. This spares looking behind every activation."""
    found = indexing(node)
    is_unsummed = bool(found.zeros) and not any(index.reduction for index in found.indices)
    return node.primitive in (lax.eq_p, *SCATTERS) or (is_unsummed and any(map(_has_mask, node.inputs)))


def function_of_entries(node: Node, operand: Term) -> Term | None:
    """The term of `node`, given that of its `sparse_operand`. None unless that is sparse, or has separate bands."""
    if whole := _on_nonzeros(operand, functools.partial(_applied, node, 1)):
        return whole
    parts = addends(operand, 1)
    if not all(are_on_different_diagonals(a.term, b.term) for a, b in itertools.combinations(parts, 2)):
        return None
    terms = [term for x in parts if (term := _on_nonzeros(x.term, functools.partial(_applied, node, x.sign)))]
    if len(terms) < len(parts):
        return None
    sizes, total = dict(enumerate(operand.sizes[x] for x in operand.out)), Sum(tuple(terms), (1,) * len(terms), True)
    return Term(sizes, (Factor(total, tuple(sizes)),), tuple(sizes), node.dtype)


def _on_nonzeros(term: Term, function: Callable[[Any], Any]) -> Term | None:
    """`f(mask * values)` as `mask * f(values)`. None if the values are as many as the entries."""
    masks = [x for x in term.factors if type(x.source) is Selector and term.summed.isdisjoint(x.indices)]
    data = tuple(x for x in term.factors if x not in masks)
    out = tuple(index for index in dict.fromkeys(term.out) if any(index in x.indices for x in data))
    if len(out) == len(term.out) or not (masks or len(set(term.out)) < len(term.out)):
        return None
    values = replace(term, sizes={index: term.sizes[index] for index in (*out, *term.summed)}, factors=data, out=out)
    factors = (Factor(Sum((values,), (1,), is_distributable=False, function=function), out), *masks)
    return Term({index: term.sizes[index] for index in term.out}, covering(factors, factors), term.out, term.dtype)


def _applied(node: Node, sign: int, values: Any) -> Any:
    """The operation of `node` on other values, which are negated first if `sign` is negative."""
    x = (values if sign > 0 else -values).astype(node.dtype)
    operands = [x if uniform_value(y) is None else lax.full(x.shape, uniform_value(y), y.dtype) for y in node.inputs]
    return node.primitive.bind(*operands, **node.params).astype(values.dtype)
