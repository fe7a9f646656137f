"""Moves a running sum of products, such as a weight's gradient, out of a scan."""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxshape import compat
from jaxshape.analysis.constants import uniform_value
from jaxshape.analysis.structure import Einsum, as_einsum
from jaxshape.ir.checked import Fallback, checked_p
from jaxshape.ir.graph import Node
from jaxshape.rewrite.accuracy import MAX_LOSS
from jaxshape.rewrite.rule import rule
from jaxshape.rules.loops.batching_cost import BatchingCost
from jaxshape.rules.loops.loop import Loop, on_loop


class RunningSum(NamedTuple):
    """A carry to which each step adds `terms`, by the nodes `additions`. Nothing else in the loop reads them."""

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
    """Whether its type has a wide range. In another order, a sum in float16 could overflow."""
    return not jnp.issubdtype(total.dtype, jnp.floating) or jnp.finfo(total.dtype).maxexp >= 128


def running_sums(loop: Loop) -> list[RunningSum]:
    sums = []
    for carry in filter(_may_be_reordered, loop.used_carries):
        node, terms, additions = carry, [], []
        while len(users := loop.users[node]) == 1 and node not in loop.returned and users[0].primitive is lax.add_p:
            terms += [operand for operand in users[0].inputs if operand is not node]
            additions.append(node := users[0])
        is_alone = not loop.users[node] and loop.returned.count(node) == 1
        if terms and node is loop.next[carry] and is_alone and all(term.shape == carry.shape for term in terms):
            sums.append(RunningSum(carry, terms, additions))
    return sums


def _outer_sum(multiply: Any) -> Any:
    def step(state: Any, x: Any) -> Any:
        h, total = state
        return (jnp.tanh(h + x), total + multiply(h, x)), None

    return lambda total, xs: lax.scan(step, (xs[0], total), xs)[0]


@rule(
    lax.scan_p,
    family="loops",
    fires=(_outer_sum(jnp.outer), "f32[128, 128]", "f32[16, 128]"),
    skips=(_outer_sum(jnp.multiply), "f32[128]", "f32[16, 128]"),
)
@on_loop
def contract_after_loop(loop: Loop) -> Any:
    """A running sum of products is one product over all the steps: sum_t a_t^T b_t = A^T B."""
    if not loop.is_counted:
        return None
    cost, sums = BatchingCost(loop), running_sums(loop)
    products: dict[Node, Einsum] = {}
    gain = 0.0
    for total in sums:
        found = {term: x for term in total.terms if (x := _movable_product(loop, term))}
        # A product and the sum are written and read at each step. So would the stacked factors be.
        stacks = {factor for product in found.values() for factor in product.factors}.difference(loop.xs)
        saved = 4 * cost.traffic(found) - 2 * cost.traffic(stacks)
        if saved > 0 and len(found) == len(total.terms):  # one that stays might cancel the others at each step
            products, gain = products | found, gain + saved + len(found) * loop.context.model.rates["kernel_seconds"]
    if not products:
        return None
    factors = dict.fromkeys(x for product in products.values() for x in product.factors)
    if objection := cost.weigh(gain, factors.keys() - loop.xs, "after"):
        return objection

    taken = {total.carry: total.take(loop, products) for total in sums}
    final, stacked = loop.run(loop.used_carries, [*loop.used_ys, *factors])
    for carry, terms in taken.items():
        if terms:
            is_alone = len(terms) == 1 and uniform_value(loop.init[carry]) == 0
            may_cancel = is_alone or loop.context.options.allows("fast")
            final[carry] = _summed(final[carry], [products[term] for term in terms], stacked, may_cancel)
    return loop.results(final, stacked)


def _movable_product(loop: Loop, term: Node) -> Einsum | None:
    product, is_private = as_einsum(term), len(loop.users[term]) == 1 and term not in loop.returned
    return product if product and is_private and loop.varying.issuperset(product.factors) else None


def _summed(start: Any, products: Sequence[Einsum], stacked: Mapping[Node, Any], may_cancel: bool) -> Any:
    """Returns `start` plus the products of all steps. If these turn out to cancel, it is redone step by step."""
    operands = [start, *(stacked[x] for product in products for x in product.factors)]
    totals = [product.summed([stacked[x] for x in product.factors]) for product in products]
    total = start + functools.reduce(lax.add, totals)
    if may_cancel:
        return total

    def step_by_step(start: Any, *factors: Any) -> list[Any]:
        terms = lambda rows: (product.of(rows[2 * at : 2 * at + 2]) for at, product in enumerate(products))
        step = lambda so_far, rows: (functools.reduce(lax.add, terms(rows), so_far), None)
        zeros = jnp.zeros_like(functools.reduce(lax.add, terms([x[0] for x in factors])))  # in the type of the steps
        return [lax.scan(step, start + zeros, factors)[0]]

    with jax.core.eval_context():
        jaxpr, _ = compat.trace(step_by_step, list(map(jax.typeof, operands)))
    largest = lambda x: jnp.abs(x).max(initial=0)
    passed = largest(functools.reduce(lax.max, map(jnp.abs, totals))) / MAX_LOSS <= largest(total)
    return checked_p.bind(passed & jnp.isfinite(largest(total)), total, *operands, fallback=Fallback(jaxpr))
