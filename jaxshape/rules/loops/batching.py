"""Work that waits for no carry, or that no carry waits for, is done for all steps at once."""

import functools
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import filterfalse
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxshape.analysis.speculation import is_speculatable
from jaxshape.backends.cost import FUSED
from jaxshape.compat import is_key
from jaxshape.ir.checked import checked_p
from jaxshape.ir.export import bind, interpret
from jaxshape.ir.graph import Node, ancestors, constant_p, result_p
from jaxshape.ir.properties import ELEMENTWISE, REDUCTIONS, VIEWS, has_only_threefry_keys, named
from jaxshape.rewrite.rule import rule
from jaxshape.rules.loops.lines import lines
from jaxshape.rules.loops.loop import Loop, on_loop
from jaxshape.rules.loops.pricing import RANDOM, Pricing
from jaxshape.rules.loops.sums import running_sums

_KEY_STEPS = RANDOM | named("random_wrap random_unwrap")
_KEY_PLUMBING = _KEY_STEPS | VIEWS | named("unstack split") | {constant_p, result_p}
_IN_STEP = ELEMENTWISE | named("bitcast_convert_type")
# Under `vmap` these do the same work in fewer calls. A `cond` would run both branches, and a `while` its longest trip.
_BATCHABLE = (
    FUSED | REDUCTIONS | _KEY_STEPS | {constant_p, result_p, checked_p}
    | named("dot_general conv_general_dilated gather triangular_solve custom_linear_solve fft")
)  # fmt: skip


def _is_batchable(node: Node) -> bool:
    return node.primitive in _BATCHABLE and is_speculatable(node) and has_only_threefry_keys(node)


def _at_all_steps(loop: Loop, stacked: dict[Node, Any], wanted: Sequence[Node]) -> dict[Node, Any]:
    """The stacked values of some nodes, from those of the varying nodes that they depend on."""
    nodes = ancestors(wanted, lambda node: node in stacked or node in loop.consts)

    def step(*slices: Any) -> list[Any]:
        values = interpret(nodes, {**loop.consts, **dict(zip(stacked, slices, strict=True))})
        return [values[node] for node in wanted]

    return dict(zip(wanted, jax.vmap(step, axis_size=loop.length)(*stacked.values()), strict=True))


def _operands(loop: Loop, nodes: Collection[Node]) -> list[Node]:
    """The varying values that `nodes` read from elsewhere."""
    return list(dict.fromkeys(x for node in nodes for x in node.inputs if x in loop.varying and x not in nodes))


def _bound(loop: Loop, known: Collection[Node]) -> set[Node]:
    """What cannot be done before the loop, even if the values of the `known` carries are."""
    return loop.descendants([*(x for x in loop.init if x not in known), *filterfalse(_is_batchable, loop.nodes)])


def _key_chains(loop: Loop) -> list[Node]:
    """The carries that are only ever split or folded, whatever the rest of the loop does."""
    is_plumbing = lambda node: node.primitive in _KEY_PLUMBING
    chains = []
    for carry in loop.carries:
        if carry.size <= 2 or is_key(carry.dtype):
            steps = ancestors([loop.next[carry]], lambda node: not is_plumbing(node))
            leaves = {x for node in steps for x in node.inputs if not is_plumbing(x)}
            if leaves == {carry} and any(node.primitive in RANDOM for node in steps):
                chains.append(carry)
    return chains


def _with_cheap_followers(loop: Loop, seeds: Iterable[Node], free: set[Node], sources: set[Node]) -> dict[Node, None]:
    """The seeds, what they need, and the elementwise work after them that leaves no more to store."""
    is_given = lambda node: node in sources or node not in loop.varying
    chosen = dict.fromkeys(ancestors(seeds, is_given))
    for node in loop.nodes:
        operands = [x for x in node.inputs if x in loop.varying]
        if node in free and operands and all(x in chosen for x in operands):
            is_in_step = node.primitive in _IN_STEP and node.size == operands[0].size
            if is_in_step or node.primitive is result_p:
                chosen[node] = None
    return chosen


def _recurrence(project: Any) -> Any:
    return lambda w, xs: lax.scan(lambda h, x: (jnp.tanh(project(w, h, x)),) * 2, xs[0], xs)[1]


_RECURRENCE_ARGUMENTS = "f32[128, 128]", "f32[16, 128]"


@rule(
    lax.scan_p,
    family="loops",
    fires=(_recurrence(lambda w, h, x: h / 2 + x @ w / 64), *_RECURRENCE_ARGUMENTS),
    skips=(_recurrence(lambda w, h, x: h @ w / 64 + x), *_RECURRENCE_ARGUMENTS),
)
@on_loop
def batch_before_loop(loop: Loop) -> Any:
    """What depends only on the scanned inputs, a counter or a chain of keys is one batched step before the loop."""
    if not loop.is_counted:
        return None
    pricing, chains = Pricing(loop), _key_chains(loop)
    counters = {carry: line for carry, line in lines(loop).items() if carry in loop.init}
    in_chain = {x for x in ancestors((loop.next[key] for key in chains), loop.is_input) if x in loop.varying}
    in_chain |= {user for node in in_chain for user in loop.users[node] if user.primitive is result_p}
    sources = {*loop.xs, *counters, *chains, *in_chain}
    free = loop.varying - _bound(loop, sources) - sources
    seeds = [node for node in loop.nodes if node in free and pricing.is_seed(node)]
    if not seeds:
        return None

    chosen = _with_cheap_followers(loop, seeds, free, sources)
    is_read = lambda node: node in loop.returned or any(user not in chosen for user in loop.users[node])
    edge = [node for node in chosen if is_read(node) and not node.has_results]
    if objection := pricing.objection(chosen, stored=edge, place="before"):
        return objection

    read = _operands(loop, chosen)
    waiting = [x for x in read if x not in counters]
    keys = [key for key in chains if key in loop.used_carries] if set(waiting).difference(loop.xs) else []
    final, given = loop.run(keys, waiting, with_effects=False)
    given |= {x: counters[x].values(loop.length, x) for x in read if x in counters}
    stacked = _at_all_steps(loop, given, edge)
    for node in edge:
        loop.replace(node, loop.scanned(stacked[node]))
    return loop.rebuilt(final, stacked)


def _joined_products(loop: Loop) -> Iterator[tuple[Node, int]]:
    """The products of a fixed operand and one that is joined along the contracted axis, each with the latter's side."""
    for dot in loop.nodes:
        if dot.primitive is lax.dot_general_p and dot.dtype in (jnp.float32, jnp.float64):
            inner, batch = dot.dimension_numbers
            for side, join in enumerate(dot.inputs):
                is_joined = join.primitive is lax.concatenate_p and tuple(inner[side]) == (join.dimension,)
                if is_joined and not batch[0] and dot.inputs[1 - side] in loop.consts:
                    yield dot, side


@rule(
    lax.scan_p,
    family="loops",
    gain="none",
    fires=(_recurrence(lambda w, h, x: jnp.concatenate([x, h]) @ w / 64), "f32[256, 128]", "f32[16, 128]"),
    skips=(_recurrence(lambda w, h, x: jnp.concatenate([x * h, h]) @ w / 64), "f32[256, 128]", "f32[16, 128]"),
)
@on_loop
def split_joined_product(loop: Loop) -> Any:
    """[x, h] W = x W1 + h W2, of which the first term can leave the loop."""
    products = list(_joined_products(loop)) if loop.is_counted else []
    if not products:
        return None
    pricing, bound = Pricing(loop), _bound(loop, lines(loop))
    for dot, side in products:
        join, weights, axis = dot.inputs[side], dot.inputs[1 - side], dot.dimension_numbers[0][1 - side][0]
        free = sum(part.size for part in join.inputs if part in loop.varying and part not in bound)
        gain = free / max(join.size, 1) * pricing.traffic([weights]) - 3 * pricing.traffic([dot])
        if join in bound and not pricing.weigh(gain, [dot], "before"):
            blocks = lax.split(loop.consts[weights], [part.shape[join.dimension] for part in join.inputs], axis)
            pairs = sorted(zip(join.inputs, blocks, strict=True), key=lambda pair: pair[0] in bound)
            terms = [bind(dot, [loop.view(part), loop.constant(block)][:: 1 - 2 * side]) for part, block in pairs]
            loop.replace(dot, sum(terms[1:], terms[0]))
            return loop.rebuilt()


def _readout(project: Any) -> Any:
    return lambda w, xs: lax.scan(lambda h, x: (jnp.tanh(h + x), project(w, h)), xs[0], xs)[1]


@rule(
    lax.scan_p,
    family="loops",
    fires=(_readout(lambda w, h: h @ w), *_RECURRENCE_ARGUMENTS),
    skips=(_readout(lambda w, h: h * w[0]), *_RECURRENCE_ARGUMENTS),
)
@on_loop
def batch_after_loop(loop: Loop) -> Any:
    """What only feeds stacked outputs or running sums is one batched step after the loop."""
    if not loop.is_counted:
        return None
    pricing, sums = Pricing(loop), running_sums(loop)
    additions = {node for total in sums for node in total.additions}
    awaited = [loop.next[carry] for carry in loop.carries if loop.next[carry] not in additions]
    awaited += filterfalse(_is_batchable, loop.nodes)
    inside = {*ancestors(awaited, loop.is_input), *additions}
    seeds = [node for node in loop.nodes if node in loop.varying and node not in inside and pricing.is_seed(node)]
    if not seeds:
        return None

    late = loop.descendants(seeds) - additions
    chosen = dict.fromkeys(node for node in loop.nodes if node in late)
    for node in reversed(loop.nodes):  # a broadcast is cheaper to make again than to store
        is_copies = node.primitive is lax.broadcast_in_dim_p and node in loop.varying
        if is_copies and any(user in chosen for user in loop.users[node]):
            chosen[node] = None
    sums = [total for total in sums if any(term in chosen for term in total.terms)]
    summed = [term for total in sums for term in total.terms]  # all of a step's terms, since they may cancel
    early = [x for x in summed if x in loop.varying and x not in chosen]
    read = list(dict.fromkeys([*_operands(loop, chosen), *early]))
    stored = [x for x in read if x not in loop.xs and x not in loop.used_ys]
    if objection := pricing.objection(chosen, stored, place="after"):
        return objection

    for total in sums:
        total.take(loop, total.terms)
    final, stacked = loop.run(loop.used_carries, [*(y for y in loop.used_ys if y not in chosen), *read])
    wanted = list(dict.fromkeys([*(y for y in loop.used_ys if y in chosen), *summed]))
    stacked |= _at_all_steps(loop, {x: stacked[x] for x in read}, wanted)
    for total in sums:
        final[total.carry] += lax.reduce_sum(functools.reduce(lax.add, [stacked[x] for x in total.terms]), [0])
    return loop.results(final, stacked)
