"""Carries that only add up, such as the gradient of a weight that every step uses."""

import functools
from collections.abc import Collection
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxshape.ir.graph import Node
from jaxshape.passes.loops.loop import Loop, on_loop
from jaxshape.passes.loops.pricing import Pricing
from jaxshape.passes.loops.products import as_product
from jaxshape.rewrite.rule import rule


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


def _may_be_reordered(total: Node) -> bool:
    """In another order, a sum could leave the range of a type such as float16."""
    return not jnp.issubdtype(total.dtype, jnp.floating) or jnp.finfo(total.dtype).maxexp >= 128


def running_sums(loop: Loop) -> list[Sum]:
    sums = []
    for carry in filter(_may_be_reordered, loop.used_carries):
        node, terms, additions = carry, [], []
        while len(users := loop.users[node]) == 1 and node not in loop.returned and users[0].primitive is lax.add_p:
            terms += [operand for operand in users[0].inputs if operand is not node]
            additions.append(node := users[0])
        is_alone = not loop.users[node] and loop.returned.count(node) == 1
        if terms and node is loop.next[carry] and is_alone and all(term.shape == carry.shape for term in terms):
            sums.append(Sum(carry, terms, additions))
    return sums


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
        product = as_product(term)
        if product and loop.varying.issuperset(product.factors) and len(loop.users[term]) == 1:
            # The product and the sum are written and read at each step. So would the stacked factors be.
            saved = 4 * pricing.traffic([term]) - 2 * pricing.traffic(set(product.factors) - set(loop.xs))
            if saved > 0 and term not in loop.returned:
                products[term], gain = product, gain + saved + loop.context.model.rates["kernel_seconds"]
    if not products:
        return None
    factors = dict.fromkeys(x for product in products.values() for x in product.factors)
    if objection := pricing.weigh(gain, factors.keys() - loop.xs, "after"):
        return objection

    taken = {total.carry: total.take(loop, products) for total in sums}
    final, stacked = loop.run(loop.used_carries, [*loop.used_ys, *factors])
    for carry, terms in taken.items():
        for product in map(products.__getitem__, terms):
            final[carry] += product.summed([stacked[x] for x in product.factors])
    return loop.results(final, stacked)
