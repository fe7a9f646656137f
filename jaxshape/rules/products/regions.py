"""Merges the definitions of operations into terms, as far as no value would be computed twice."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxshape.analysis.sizes import same_count
from jaxshape.analysis.structure.definitions import definition, is_definable, keeps_values
from jaxshape.analysis.structure.terms import (
    Factor,
    Selector,
    Sum,
    Term,
    addends,
    conjugated,
    covering,
    is_squared,
    may_cancel,
    only_picks,
    opened,
    renamed,
    substitute,
    unsummed_leaves,
)
from jaxshape.ir.graph import Graph, Node
from jaxshape.ir.properties import named
from jaxshape.rules.products.cancellation import (
    are_apart,
    are_crossed,
    is_compressed,
    is_dense,
    is_product,
    with_differences,
)
from jaxshape.rules.products.separation import separated

MAX_FACTORS = 128  # of one term; a longer product is ordered in parts, over several rounds
_MERGED_AT_ONCE = 48  # which leaves room to join such parts
_DETOUR = 3  # terms

# Only these give less than they read, and so leave an order to choose.
_SHRINKING = named("dot_general reduce_sum slice dynamic_slice gather scatter-add")
_JOINS = named("concatenate stack")


class Regions:
    """`terms` has a term for each operation that feeds a sum or a selection. Shared values stand in it as leaves."""

    def __init__(self, graph: Graph, is_fast: bool) -> None:
        self.graph, self._is_fast = graph, is_fast
        self.terms: dict[Node, Term] = {}
        self.undistributed: list[Node] = []  # differences that are multiplied as they stand
        self._contracted: set[Node] = set()  # with a sum in their term, or in those of its leaves
        for node in _feeding_sums(graph):
            if (term := definition(node)) is not None and (term := self._merged(node, term)) is not None:
                self.terms[node] = term
                if term.summed or not self._contracted.isdisjoint(term.leaves()):
                    self._contracted.add(node)

    def opened(self, term: Term, node: Node, inner: Term) -> Term | None:
        if term.weight + sum(x is node for x in term.leaves()) * (inner.weight - 1) > MAX_FACTORS:
            return None
        is_free = self._is_fast or not jnp.issubdtype(term.dtype, jnp.inexact)
        if not is_free and not only_picks(term):
            if (guarded := with_differences(inner)) is None:
                return None
            inner = guarded
        result = opened(term, node, inner, is_free)
        return result if result and not self._squares_product(term, inner, result) else None

    def is_elementwise(self, term: Term) -> bool:
        """Whether it only multiplies two or more arrays of its own size."""
        whole = [x.source for x in term.factors if set(x.indices) >= set(term.out)]
        return not term.summed and len(whole) > 1 and all(type(x) is Node for x in whole)

    def _merged(self, node: Node, term: Term) -> Term | None:
        if (total := term.factors[0].source if term.factors else None) and type(total) is Sum:
            return self._merged_sum(node, term, total)
        is_conversion = node.primitive is lax.convert_element_type_p and not keeps_values(node.inputs[0], node)
        if is_conversion or node.primitive is lax.select_n_p:
            return self._masked(node, term)
        if node.primitive is lax.conj_p:
            return self._conjugate(node, term)
        if node.primitive is lax.dot_general_p:
            self.undistributed += [x for x in node.inputs if x.primitive is lax.sub_p and x not in self.terms]
        return self._with_operands(node, term)

    def _with_operands(self, node: Node, term: Term) -> Term:
        is_outer = is_outer_product(term)
        for operand in dict.fromkeys(term.leaves()):
            inner = self.terms.get(operand)
            if inner is None or (is_outer and inner.has_sums):
                continue
            if inner.is_view or self._may_absorb(node, operand):
                merged = self.opened(term, operand, inner)
                if merged and merged.weight <= _MERGED_AT_ONCE:
                    term = merged
        return term

    def _may_absorb(self, node: Node, operand: Node) -> bool:
        """A broadcast stays a view, which every reader sees through whatever becomes of its operand."""
        is_copying = node.primitive is lax.broadcast_in_dim_p and not same_count(node.shape, operand.shape)
        return not is_copying and self.graph.uses[operand] == node.inputs.count(operand)

    def _squares_product(self, outer: Term, inner: Term, merged: Term) -> bool:
        """j' (j v) stays two terms, since a product j can be opened in each of them but not in both at once."""
        products = self._contracted.intersection(inner.leaves()).intersection(outer.leaves())
        return not inner.is_view and any(is_squared(merged, x) and not is_squared(inner, x) for x in products)

    def _masked(self, node: Node, term: Term) -> Term | None:
        """A mask that marks places is structure. One made of data hides NaNs, as no factor could."""
        mask = self.terms.get(node.inputs[0])
        if mask is None or not mask.is_mask:
            return None
        masked = substitute(term, 0, replace(mask, factors=covering(mask.factors, term.factors[1:])))
        return masked and self._with_operands(node, masked)

    def _conjugate(self, node: Node, term: Term) -> Term | None:
        """Factor by factor. That of a shared value too if it sums nothing, or k* k would become a Gram matrix."""
        inner = self.terms.get(node.inputs[0])
        if inner is None or (inner.has_sums and not self._may_absorb(node, node.inputs[0])):
            return None
        return substitute(term, 0, conjugated(inner))

    def _merged_sum(self, node: Node, term: Term, total: Sum) -> Term | None:
        """None if the sum is best left as it is, since no product could gain by going into it."""
        terms = tuple(self._with_operands(node, addend) for addend in total.terms)
        if (factored := _factored(replace(total, terms=terms), node.dtype)) is not None:
            return factored if factored.weight <= _MERGED_AT_ONCE else None
        distributable = self._distributable(node, replace(total, terms=terms))
        merged = distributable and replace(term, factors=(Factor(distributable, term.factors[0].indices),))
        return merged if merged and merged.weight <= _MERGED_AT_ONCE else None

    def _distributable(self, node: Node, total: Sum) -> Sum | None:
        if total.is_distributable:  # its parts do not overlap
            return None if self._is_dense_join(node) else total
        # A shared operand is judged by what it is made of, since it may yet be opened.
        known, as_it_is = [self._unshared(x) for x in total.terms], replace(total, is_distributable=True)
        if self._is_fast or not jnp.issubdtype(node.dtype, jnp.inexact):
            return as_it_is if any(is_compressed(x) or is_product(x) for x in known) else None
        sides = list(map(addends, known, total.signs))
        if are_apart(*sides):
            return as_it_is
        if apart := separated(*map(addends, total.terms, total.signs)):
            return apart
        # Two readings of one product cancel with their errors, as in k - diag(diag(k)).
        has_product = any(map(is_product, known)) and not set.intersection(*map(self._products_read, total.terms))
        is_crossed = all(are_crossed(a.term, b.term) or are_apart([a], [b]) for a, b in itertools.product(*sides))
        return replace(as_it_is, may_cancel=True) if has_product or is_crossed else None

    def _products_read(self, term: Term) -> set[Node]:
        """Those whose entries reach the result with their rounding errors, also by way of a few other terms."""
        found = latest = self._contracted.intersection(unsummed_leaves(term))
        for _ in range(_DETOUR):
            latest = {x for node in latest for x in unsummed_leaves(self.terms[node]) if x in self._contracted} - found
            found = found | latest
        return found

    def _is_dense_join(self, node: Node) -> bool:
        parts = [self.terms[x] for x in node.inputs if x in self.terms]
        return node.primitive in _JOINS and all(map(is_dense, parts))

    def _unshared(self, term: Term) -> Term:
        leaves = list(term.leaves())
        is_shared = (term.is_view or not may_cancel(term)) and len(leaves) == 1 and leaves[0] in self.terms
        return (is_shared and self.opened(term, leaves[0], self.terms[leaves[0]])) or term


def is_outer_product(term: Term) -> bool:
    """Such a term takes in no sums while it may yet be shared: with them, its square could not be opened."""
    return not term.has_sums and not term.is_view and not is_dense(term)


def _feeding_sums(graph: Graph) -> Iterator[Node]:
    wanted: set[Node] = set()
    for node in reversed(graph.nodes):
        if node.primitive in _SHRINKING or (node in wanted and is_definable(node)):
            wanted.update((node, *node.inputs))
    return (node for node in graph.nodes if node in wanted)


def _factored(total: Sum, dtype: Any) -> Term | None:
    """What the terms share is taken out: diag(a) + diag(b) = diag(a + b), and g a + g b = g (a + b) for small a and b.

    The derivative of `tanh` is of the second form, and hides a product.
    """
    first = total.terms[0]
    if len({tuple((x.out.index(index), x.sizes[index]) for index in x.out) for x in total.terms}) > 1:
        return None
    terms = [renamed(x, dict(zip(x.out, first.out, strict=True))) for x in total.terms]
    whole = [x for x in terms[0].factors if type(x.source) is Node and x.indices and set(x.indices) <= set(first.out)]
    common = [x for x in dict.fromkeys(whole) if all(x in term.factors for term in terms)]
    if any(type(x.source) is Selector for term in terms for x in term.factors):
        common = []  # outside a selector, a factor's NaNs would show
    rests = [list(term.factors) for term in terms]
    for rest, factor in itertools.product(rests, common):
        rest.remove(factor)
    if not any(rests) and sum(total.signs) == 0:
        return None  # x - x is zero, even where a product with x overflows
    used = {index for rest in rests for x in rest for index in x.indices}
    out = tuple(index for index in dict.fromkeys(first.out) if index in used)
    if len(out) == len(first.out):
        return None
    inner = tuple(
        replace(term, sizes={x: term.sizes[x] for x in (*out, *term.summed)}, factors=tuple(rest), out=out)
        for term, rest in zip(terms, rests, strict=True)
    )
    factors = (*common, Factor(Sum(inner, total.signs, is_distributable=False), out))
    return Term({index: first.sizes[index] for index in first.out}, factors, first.out, dtype)
