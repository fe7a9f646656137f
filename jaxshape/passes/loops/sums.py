"""Carries that only add up, such as the gradient of a weight that every step uses."""

import functools
from collections.abc import Collection
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxshape.ir.graph import Node
from jaxshape.passes.loops.loop import Loop, Outputs, on_loop
from jaxshape.passes.loops.pricing import Pricing
from jaxshape.rewrite.rule import rule
from jaxshape.rules.broadcasts import is_broadcast


class Sum(NamedTuple):
    """`carry` goes on as itself plus `terms`, and nothing else in the loop reads it or the `additions`."""

    carry: Node
    terms: list[Node]
    additions: list[Node]

    def take(self, loop: Loop, moved: Collection[Node]) -> list[Node]:
        """Leaves the terms among `moved` out of the loop's sum, and returns them."""
        if taken := [term for term in self.terms if term in moved]:
            kept = (loop.view(term) for term in self.terms if term not in moved)
            loop.advance(self.carry, functools.reduce(lax.add, kept, loop.view(self.carry)))
        return taken


def running_sums(loop: Loop) -> list[Sum]:
    sums = []
    for carry in loop.used_carries:
        node, terms, additions = carry, [], []
        while len(users := loop.users[node]) == 1 and node not in loop.returned and users[0].primitive is lax.add_p:
            terms += [operand for operand in users[0].inputs if operand is not node]
            additions.append(node := users[0])
        is_alone = not loop.users[node] and loop.returned.count(node) == 1
        if terms and node is loop.next[carry] and is_alone and all(term.shape == carry.shape for term in terms):
            sums.append(Sum(carry, terms, additions))
    return sums


class _Product(NamedTuple):
    """A term as an einsum of two factors, with integers for indices."""

    factors: list[Node]
    indices: list[list[int]]
    result: list[int]
    params: dict[str, Any]

    def summed(self, stacked: list[Any]) -> Any:
        step = max([-1, *self.indices[0], *self.indices[1]]) + 1
        operands = [part for x, axes in zip(stacked, self.indices, strict=True) for part in (x, [step, *axes])]
        return jnp.einsum(*operands, self.result, **self.params)


def _as_product(term: Node) -> _Product | None:
    if term.primitive is lax.transpose_p and (product := _as_product(term.inputs[0])):
        return product._replace(result=[product.result[axis] for axis in term.permutation])
    if term.primitive is lax.mul_p:
        parts = [_unstretched(factor, term) for factor in term.inputs]
        factors, indices = [factor for factor, _ in parts], [axes for _, axes in parts]
        is_outer = {*indices[0], *indices[1]} >= set(range(term.ndim)) and all(x.size < term.size for x in factors)
        params = {"precision": lax.Precision.HIGHEST}
        return _Product(factors, indices, list(range(term.ndim)), params) if is_outer else None
    if term.primitive is lax.dot_general_p and term.inputs[0].dtype == term.inputs[1].dtype:
        (left, right), (inner, batch) = term.inputs, term.dimension_numbers
        shared = dict(zip((*inner[1], *batch[1]), (*inner[0], *batch[0]), strict=True))
        indices = [list(range(left.ndim)), [shared.get(axis, left.ndim + axis) for axis in range(right.ndim)]]
        result = [*batch[0], *(index for axes in indices for index in axes if index not in shared.values())]
        params = {"precision": term.precision, "preferred_element_type": term.dtype}
        return _Product([left, right], indices, result, params)
    return None


def _unstretched(factor: Node, term: Node) -> tuple[Node, list[int]]:
    """A factor before it was broadcast, and its indices: the term's axes, or spare ones where it has size 1."""
    axes = list(range(factor.ndim))
    if is_broadcast(factor):
        factor, axes = factor.inputs[0], list(map(int, factor.broadcast_dimensions))
    return factor, [x if size == term.shape[x] else term.ndim + x for x, size in zip(axes, factor.shape, strict=True)]


def _outer_sum(multiply: Any) -> Any:
    def step(state: Any, x: Any) -> Any:
        h, total = state
        return (jnp.tanh(h + x), total + multiply(h, x)), None

    return lambda total, xs: lax.scan(step, (xs[0], total), xs)[0]


@rule(
    lax.scan_p,
    fires=(_outer_sum(jnp.outer), "f32[128, 128]", "f32[16, 128]"),
    skips=(_outer_sum(jnp.multiply), "f32[128]", "f32[16, 128]"),
)
@on_loop
def contract_after_loop(loop: Loop) -> Any:
    """A running sum of products is one product over all the steps: sum_t a_t^T b_t = A^T B."""
    if not loop.is_counted:
        return None
    pricing, sums = Pricing(loop), running_sums(loop)
    products, gain = {}, 0.0
    for term in (term for total in sums for term in total.terms):
        product = _as_product(term) if jnp.issubdtype(term.dtype, jnp.inexact) else None
        if product and loop.varying.issuperset(product.factors) and len(loop.users[term]) == 1:
            # The product and the sum are written and read at each step. So would the stacked factors be.
            saved = 4 * pricing.traffic([term]) - 2 * pricing.traffic(set(product.factors) - set(loop.xs))
            if saved > 0 and term not in loop.returned:
                products[term], gain = product, gain + saved + loop.context.model.rates["kernel_seconds"]
    stored = list(dict.fromkeys(x for product in products.values() for x in product.factors if x not in loop.xs))
    if not products or (objection := pricing.weigh(gain, stored, "after")):
        return objection if products else None

    taken = {total.carry: total.take(loop, products) for total in sums}
    final, stacked = loop.run(loop.used_carries, [*loop.used_ys, *stored])
    for carry, terms in taken.items():
        for product in map(products.__getitem__, terms):
            final[carry] += product.summed([loop.xs[x] if x in loop.xs else stacked[x] for x in product.factors])
    return loop.results(Outputs(final, stacked))
