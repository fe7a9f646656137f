"""Lets a loop work with the factors of a matrix that was multiplied out for it.

The matrix may be a constant of the loop, or what an earlier scan stacked, as the residuals of a gradient are.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxshape.analysis.sizes import is_static
from jaxshape.ir.builder import Builder, body_graph
from jaxshape.ir.compat_loops import scan_layout
from jaxshape.ir.export import interpret
from jaxshape.ir.graph import Graph, Node, ancestors, input_p
from jaxshape.passes.contractions.definitions import is_definable
from jaxshape.passes.contractions.reorder import reordered_on_trial
from jaxshape.passes.loops.loop import LOOPS, Loop, is_plain
from jaxshape.rewrite.context import Context
from jaxshape.rewrite.editor import Editor
from jaxshape.rewrite.rule import graph_rule

_MIN_ELEMENTS = 1024
_MAX_RECIPE = 48  # operations
_SMALLER = 4  # times than the matrix, for a value to count as one of its factors


@dataclass(frozen=True)
class _Recipe:
    """How an input of the body is made: before the loop, or at the same step of the scan `stacker`."""

    nodes: Sequence[Node]
    leaves: Sequence[Node]
    stacker: Node | None
    is_private: bool


@dataclass(frozen=True)
class _Reformed:
    """A new body. It takes the old body's inputs, and then the `leaves`, each with the scan that has it."""

    body: Graph
    leaves: Sequence[tuple[Node, Node | None]]


def _iteration(u: Any, x: Any) -> Any:
    matrix = jnp.eye(len(x)) - u @ u.T
    return lax.scan(lambda x, _: (jnp.tanh(matrix @ x), None), x, length=8)[0]


@graph_rule(
    numerics="real",
    gain="estimated",
    fires=(_iteration, "f32[128, 2]", "f32[128]"),
    skips=(_iteration, "f32[64, 64]", "f32[64, 64]"),
)
def apply_factors_in_loop(graph: Graph, context: Context) -> Graph | None:
    """A loop applies u (u' x) at each step, where that is cheaper in all than to build u u' and apply it."""
    chosen: dict[Node, _Reformed] = {}
    for node in graph.nodes:
        if node.primitive in LOOPS and _can_open(node) and (recipes := dict(_recipes(node, graph))):
            is_free = not any(recipe.stacker in chosen for recipe in recipes.values())
            if is_free and (reformed := _reformed(node, recipes, context)):
                chosen[node] = reformed
    return _rebuilt(graph, chosen, context) if chosen else None


def _can_open(loop: Node) -> bool:
    return loop.is_pure and all(is_plain(x.aval) and is_static(x.shape) for x in loop.inputs)


def _body(loop: Node) -> Graph:
    return body_graph(loop.jaxpr if loop.primitive is lax.scan_p else loop.body_jaxpr)


def _roles(loop: Node) -> tuple[dict[Node, Node], dict[Node, Node]]:
    """The operands behind the body's constants, and behind its scanned inputs."""
    pairs = list(zip(_body(loop).inputs, loop.inputs[loop.params.get("cond_nconsts", 0) :], strict=True))
    if loop.primitive is lax.while_p:
        return dict(pairs[: loop.body_nconsts]), {}
    consts, _, xs = scan_layout(loop.params).split_inputs(pairs)
    return dict(consts), dict(xs)


def _recipes(loop: Node, graph: Graph) -> Iterator[tuple[Node, _Recipe]]:
    consts, xs = _roles(loop)
    if lax.dot_general_p not in _body(loop).primitives:
        return
    for inner, outer in (*consts.items(), *xs.items()):
        stacker, matrix = outer.producer if inner in xs else None, outer
        if stacker is not None:
            if stacker.primitive is not lax.scan_p or outer.index < scan_layout(stacker.params).num_carry:
                continue
            matrix = _body(stacker).outputs[outer.index]
        if inner.size >= _MIN_ELEMENTS and (stacker is None or _can_open(stacker)) and (nodes := _making(matrix)):
            leaves = list(dict.fromkeys(x for node in nodes for x in node.inputs if x not in nodes))
            given = () if stacker is None else [x for role in _roles(stacker) for x in role]
            if stacker is None or all(x in given or x.size * _SMALLER <= inner.size for x in leaves):
                yield inner, _Recipe(nodes, leaves, stacker, graph.uses[outer] == 1)


def _making(matrix: Node) -> list[Node]:
    """The large sums and products that end in `matrix`, if they are few and one of them expands its operands."""
    seen: list[Node] = []

    def is_leaf(node: Node) -> bool:
        if not node.inputs:
            return node.primitive is input_p
        is_large = is_definable(node) and is_static(node.shape) and node.size * _SMALLER > matrix.size
        seen.append(node)
        return len(seen) > 4 * _MAX_RECIPE or not (is_large or _is_pattern(node))

    nodes = ancestors([matrix], is_leaf)
    expands = lambda node: node.inputs and all(x.size * _SMALLER <= node.size for x in node.inputs)
    is_product = any(node.primitive in (lax.mul_p, lax.dot_general_p) for node in nodes)
    return nodes if len(nodes) <= _MAX_RECIPE and is_product and any(map(expands, nodes)) else []


def _is_pattern(node: Node) -> bool:
    """A small `eye` is a factor of a Kronecker product only as long as it is known for one."""
    for _ in range(6):
        if node.primitive is lax.iota_p:
            return True
        if not node.inputs or not is_definable(node) or node.primitive is lax.dot_general_p:
            return False
        node = node.inputs[0]
    return False


def _reformed(loop: Node, recipes: Mapping[Node, _Recipe], context: Context) -> _Reformed | None:
    body, builder, model = _body(loop), Builder(), context.model
    copy = lambda node, operands: builder.add(node, tuple(operands))
    leaves = {(x, recipe.stacker): builder.input(x.aval) for recipe in recipes.values() for x in recipe.leaves}
    values = {node: node for node in body.inputs}
    for inner, recipe in recipes.items():
        made = interpret(recipe.nodes, {x: leaves[x, recipe.stacker] for x in recipe.leaves}, copy)
        values[inner] = made[recipe.nodes[-1]]
    values = interpret(body.nodes, values, copy)
    opened = builder.graph([*body.inputs, *leaves.values()], [values[node] for node in body.outputs])
    if (reordered := reordered_on_trial(opened, context)) is None:
        return None

    changing = {x for x in body.inputs if x not in _roles(loop)[0]} | {x for key, x in leaves.items() if key[1]}
    for node in reordered.nodes:
        if not changing.isdisjoint(node.inputs):
            changing.add(node)
    before, after = model.of_graph(body), model.total(changing.intersection(reordered.nodes), reordered.outputs)
    if loop.primitive is lax.scan_p:  # of a `while`, which may run for ever, only the steps count
        trips = model.count([loop.length])
        built = (
            model.total(x.nodes, x.nodes[-1:]) * (trips if x.stacker else 1) for x in recipes.values() if x.is_private
        )
        before = sum(built, before * trips)
        after = sum((model.of(node) for node in reordered.nodes if node not in changing), after * trips)
    if not model.is_clear_gain(before, after):
        return None
    context.record(loop.origin, before, after, f"{len(recipes)} matrices are applied by their factors")
    return _Reformed(reordered, list(leaves))


def _rebuilt(graph: Graph, chosen: Mapping[Node, _Reformed], context: Context) -> Graph:
    wanted: dict[Node | None, list[Node]] = {}
    for leaf, stacker in (pair for reformed in chosen.values() for pair in reformed.leaves):
        wanted.setdefault(stacker, []).append(leaf)
    editor = Editor(graph, context)
    passed: dict[tuple[Node, Node], tuple[bool, Any]] = {}  # whether a stacker's leaf is scanned, and its value
    for node in graph.nodes:
        new = editor.copy(node)
        if node not in wanted and node not in chosen:
            continue
        with editor.tracing(node.origin):
            loop = Loop(editor.view(new))
            if node in chosen:
                found = (passed[x, scan] if scan else (False, editor.value(x)) for x, scan in chosen[node].leaves)
                inputs = [loop.scanned(value) if is_scanned else loop.constant(value) for is_scanned, value in found]
                _set_body(loop, _body(node), chosen[node].body, inputs)
            leaves = wanted.get(node, [])
            outputs = loop.run(
                loop.used_carries, [*loop.used_ys, *(x for x in leaves if x not in loop.consts | loop.xs)]
            )
            stacked = outputs.stacked | loop.xs
            passed.update(((x, node), (x in stacked, (stacked | loop.consts)[x])) for x in leaves)
            editor.replace(node, loop.results(outputs))
    return editor.finish()


def _set_body(loop: Loop, old: Graph, new: Graph, leaves: Sequence[Any]) -> None:
    given = dict(zip(new.inputs, [*map(loop.view, old.inputs), *leaves], strict=True))
    values = interpret(new.nodes, given, loop.operation.redo)
    for carry, output in zip(loop.carries, new.outputs, strict=False):
        loop.advance(carry, values[output])
    renamed = dict(zip(loop.ys, (values[x].node for x in new.outputs[len(loop.carries) :]), strict=True))
    loop.ys, loop.used_ys = [renamed[y] for y in loop.ys], [renamed[y] for y in loop.used_ys]
