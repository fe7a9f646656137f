"""A scan that stacks large values for a later scan, as a forward pass does, may stack what they are made of."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxshape.compat.loops import scan_layout
from jaxshape.ir.graph import Graph, Node, ancestors, constant_p
from jaxshape.ir.properties import VIEWS
from jaxshape.rewrite.context import Context
from jaxshape.rewrite.editor import Editor
from jaxshape.rewrite.rule import graph_rule
from jaxshape.rules.loops.invariants import MASKING
from jaxshape.rules.loops.loop import Loop, is_plain

MIN_ELEMENTS = 2048
MIN_EXPANSION = 8
MAX_FACTORS = 4
MAX_OPERATIONS = 48
_CHEAP = VIEWS | MASKING | {lax.iota_p, constant_p}


class _Recipe(NamedTuple):
    """How one step's value follows from values outside: fixed ones, and stacked ones."""

    value: Node
    nodes: list[Node]
    consts: dict[Node, Any]
    stacked: dict[Node, Any]

    def inside(self, loop: Loop) -> Any:
        given = {node: loop.constant(value) for node, value in self.consts.items()}
        given |= {node: loop.scanned(value) for node, value in self.stacked.items()}
        return loop.evaluate(self.nodes, given)[self.value]


def _factors(loop: Loop) -> dict[Node, list[Node]]:
    """For each varying node, the smaller ones that cheap steps spread out to it, or else itself."""
    factors = {node: [node] for node in loop.varying}
    for node in loop.nodes:
        if node in loop.varying and node.primitive in _CHEAP:
            parts = list(dict.fromkeys(part for operand in node.inputs for part in factors.get(operand, ())))
            if len(parts) <= MAX_FACTORS and sum(part.size for part in parts) < node.size:
                factors[node] = parts
    return factors


def _is_open(node: Node) -> bool:
    return node.primitive is lax.scan_p and node.is_pure and all(is_plain(x.aval) for x in node.inputs)


def _is_only_scanned(graph: Graph, result: Node) -> bool:
    def scans(user: Node) -> bool:
        consts, init, _ = scan_layout(user.params).split_inputs(user.inputs)
        return result not in (*consts, *init)

    users = graph.users[result]
    return len(users) == graph.uses[result] and all(_is_open(user) and scans(user) for user in users)


def _stack_factors(editor: Editor, old: Node, loop: Loop, passed: list[Node]) -> dict[Node, _Recipe]:
    """Replaces the scan `old`, if some of its results that are `passed` on can be made again. Returns how."""
    factors, ys = _factors(loop), {result: loop.ys[result.index - len(loop.carries)] for result in passed}
    steps = {}
    for result, y in ys.items():
        parts = factors.get(y, [y])
        nodes = ancestors([y], lambda node, parts=parts: node in parts or loop.is_input(node))  # type: ignore[misc]
        is_cheap = len(nodes) <= MAX_OPERATIONS and all(node.primitive in _CHEAP for node in nodes)
        is_spread = y.size >= max(MIN_ELEMENTS, MIN_EXPANSION * sum(part.size for part in parts))
        if is_cheap and is_spread and loop.used_ys.count(y) == 1:
            steps[result] = nodes
    if not steps:
        return {}
    dropped = {ys[result] for result in steps}
    needed = [part for result in steps for part in factors[ys[result]]]
    final, stacked = loop.run(loop.used_carries, [*(y for y in loop.used_ys if y not in dropped), *needed])
    recipes = {}
    for result, nodes in steps.items():
        consts = {x: loop.consts[x] for node in nodes for x in node.inputs if x in loop.consts}
        rows = {x: stacked[x] for x in factors[ys[result]]}
        recipes[result] = _Recipe(ys[result], nodes, consts, rows)
    unread = {ys[result]: jnp.zeros(result.shape, result.dtype) for result in steps}
    editor.replace(old, loop.results(final, stacked | unread))
    return recipes


def _gated(spread: Any) -> Any:
    step = lambda h, gains: (jnp.tanh(spread(jnp.sin(gains)) @ h), None)
    return jax.grad(lambda gains, h: lax.scan(step, h, gains)[0].sum())


@graph_rule(
    family="loops",
    numerics="exact",
    fires=(_gated(jnp.diag), "f32[3, 64]", "f32[64]"),
    skips=(_gated(lambda x: x), "f32[3, 64, 64]", "f32[64]"),
)
def stack_factors_of_residuals(graph: Graph, context: Context) -> Graph | None:
    """Of a `diag`, a `kron` or an outer product, only the factors are stacked. Its reader makes it again."""
    if sum(node.primitive is lax.scan_p for node in graph.nodes) < 2:
        return None
    editor = Editor(graph, context)
    recipes: dict[Node, _Recipe] = {}
    for old in graph.nodes:
        new = editor.copy(old)
        if not _is_open(old):
            continue
        with editor.tracing(old.origin):
            loop = Loop(editor.view(new))
            if not recipes.keys().isdisjoint(old.inputs):
                for x, operand in zip(list(loop.xs), scan_layout(old.params).split_inputs(old.inputs)[2], strict=True):
                    if operand in recipes:
                        loop.replace(x, recipes[operand].inside(loop))
                editor.replace(old, loop.rebuilt())
            elif loop.is_counted:
                passed = [x for x in graph.users[old] if x.index >= len(loop.carries) and _is_only_scanned(graph, x)]
                if found := _stack_factors(editor, old, loop, passed) if passed else None:
                    saved = context.model.kernel(0, 2 * sum(map(context.model.bytes_of, found)))
                    context.record(old.origin, saved, detail=f"{len(found)} stacked values are made again")
                    recipes |= found
    return editor.finish() if recipes else None
