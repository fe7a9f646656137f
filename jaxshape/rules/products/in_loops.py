"""Moves the factors of a matrix into a loop that multiplies by it, so that the matrix is never built."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxshape.analysis.sizes import is_static, known_at_most
from jaxshape.analysis.structure import recipe
from jaxshape.analysis.structure.definitions import is_definable
from jaxshape.analysis.structure.recipes import SMALLER
from jaxshape.compat.loops import scan_layout
from jaxshape.ir.builder import Builder, body_graph
from jaxshape.ir.export import interpret
from jaxshape.ir.graph import Graph, Node
from jaxshape.rewrite.checks import with_checks
from jaxshape.rewrite.context import Context
from jaxshape.rewrite.editor import Editor
from jaxshape.rewrite.lineage import has_checks
from jaxshape.rewrite.rule import graph_rule
from jaxshape.rewrite.values import Operation
from jaxshape.rules.loops.loop import LOOPS, Loop, is_plain
from jaxshape.rules.products.reorder import reordered_on_trial

_MIN_ELEMENTS = 1024


class _Reformed(NamedTuple):
    """A new loop body. Its inputs are those of the old body, followed by the `leaves` from outside the loop."""

    body: Graph
    leaves: Sequence[Node]


def _iteration(u: Any, x: Any) -> Any:
    matrix = jnp.eye(len(x)) - u @ u.T
    return lax.scan(lambda x, _: (jnp.tanh(matrix @ x), None), x, length=8)[0]


@graph_rule(
    family="contractions",
    numerics="real",
    gain="estimated",
    fires=(_iteration, "f32[128, 2]", "f32[128]"),
    skips=(_iteration, "f32[64, 64]", "f32[64, 64]"),
)
def apply_factors_in_loop(graph: Graph, context: Context) -> Graph | None:
    """A loop applies u (u' x) at each step, where that is cheaper in all than to build u u' and apply it."""
    chosen = {node: found for node in graph.nodes if _is_open(node) and (found := _reformed(node, graph, context))}
    if not chosen:
        return None
    editor = Editor(graph, context)

    def reformed(node: Node, operation: Operation) -> list[Any]:
        loop, (body, leaves) = Loop(operation), chosen[node]
        _set_body(loop, _body(node), body, [loop.constant(editor.value(leaf)) for leaf in leaves])
        return loop.rebuilt()

    return editor.replaced(chosen, reformed)


def _is_open(node: Node) -> bool:
    """Whether it is a pure loop over arrays of known shapes whose body has a matrix product."""
    is_loop = node.primitive in LOOPS and node.is_pure and lax.dot_general_p in _body(node).primitives
    return is_loop and all(is_plain(x.aval) and is_static(x.shape) for x in node.inputs)


def _body(loop: Node) -> Graph:
    return body_graph(loop.jaxpr if loop.primitive is lax.scan_p else loop.body_jaxpr)


def _constants(loop: Node) -> dict[Node, Node]:
    """Maps each constant input of the body to the loop's operand that gives its value."""
    pairs = list(zip(_body(loop).inputs, loop.inputs[loop.params.get("cond_nconsts", 0) :], strict=True))
    return dict(pairs[: loop.body_nconsts if loop.primitive is lax.while_p else scan_layout(loop.params).num_consts])


def _making(matrix: Node) -> list[Node]:
    """The operations that make `matrix`, if they include a product and start from much smaller arrays. Else empty."""
    nodes = recipe(matrix, is_definable)
    expands = lambda node: node.inputs and all(known_at_most(x.size * SMALLER, node.size) for x in node.inputs)
    is_product = any(node.primitive in (lax.mul_p, lax.dot_general_p) for node in nodes)
    return nodes if is_product and any(map(expands, nodes)) else []


def _reformed(loop: Node, graph: Graph, context: Context) -> _Reformed | None:
    """The body with its constant matrices made inside it and its products reordered, if that is clearly cheaper."""
    body, constants, model = _body(loop), _constants(loop), context.model
    recipes = {x: nodes for x, outer in constants.items() if x.size >= _MIN_ELEMENTS and (nodes := _making(outer))}
    if not recipes:
        return None
    builder, making = Builder(), list(dict.fromkeys(node for nodes in recipes.values() for node in nodes))
    leaves = {x: builder.input(x.aval) for node in making for x in node.inputs if x not in making}
    made = interpret(making, dict(leaves), builder.add)
    values = interpret(body.nodes, {x: made[constants[x]] if x in recipes else x for x in body.inputs}, builder.add)
    opened = builder.graph([*body.inputs, *leaves.values()], [values[node] for node in body.outputs])
    if (reordered := reordered_on_trial(opened, context)) is None:
        return None
    is_checked = has_checks(opened, reordered)
    if (reordered := with_checks([opened, reordered], context)) is None:
        return None

    changing = set(body.inputs).difference(constants)
    for node in reordered.nodes:
        if not changing.isdisjoint(node.inputs):
            changing.add(node)
    before, after = model.of_graph(body), model.total((x for x in reordered.nodes if x in changing), reordered.outputs)
    if loop.primitive is lax.scan_p:  # of a `while`, which may run for ever, only the steps count
        trips, private = model.count([loop.length]), [x for x in recipes.values() if graph.uses[x[-1]] == 1]
        before = sum((model.total(nodes, nodes[-1:]) for nodes in private), before * trips)
        after = sum((model.of(node) for node in reordered.nodes if node not in changing), after * trips)
    if not model.is_clear_gain(before, after):
        return None
    context.record(loop.origin, before, after, "a matrix is applied by its factors", is_checked)
    return _Reformed(reordered, list(leaves))


def _set_body(loop: Loop, old: Graph, new: Graph, leaves: Sequence[Any]) -> None:
    """Replaces the body `old` of the loop by `new`, whose extra inputs are the `leaves`."""
    given = dict(zip(new.inputs, [*map(loop.view, old.inputs), *leaves], strict=True))
    values = interpret(new.nodes, given, loop.operation.redo)
    for carry, output in zip(loop.carries, new.outputs, strict=False):
        loop.advance(carry, values[output])
    renamed = dict(zip(loop.ys, (values[x].node for x in new.outputs[len(loop.carries) :]), strict=True))
    loop.ys, loop.used_ys = [renamed[y] for y in loop.ys], [renamed[y] for y in loop.used_ys]
