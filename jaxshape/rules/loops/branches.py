"""Drops the unused work of a `cond`, and moves work that repeats in a loop out of its branches."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxshape.analysis.constants import uniform_value
from jaxshape.analysis.speculation import obstacle
from jaxshape.backends.cost import CLEAR_GAIN
from jaxshape.compat.loops import branch_platforms
from jaxshape.ir.builder import Builder, body_graph, remember_body
from jaxshape.ir.export import interpret, to_jaxpr
from jaxshape.ir.graph import Graph, Node, ancestors
from jaxshape.rewrite.rule import rule
from jaxshape.rewrite.values import Operation
from jaxshape.rules.loops.invariants import is_worth_hoisting
from jaxshape.rules.loops.loop import Loop, is_plain, on_loop


def _is_editable(cond: Node) -> bool:
    return not cond.effects and not branch_platforms(cond.params) and all(is_plain(x.aval) for x in cond.inputs)


def _branch(graph: Graph, inputs: Sequence[Node], outputs: Sequence[Node]) -> Any:
    """Returns the jaxpr of a part of a branch. An input may be a node inside the branch, or one that it never reads."""
    builder = Builder()
    given = [builder.input(node.aval) for node in inputs]
    made = interpret(Graph.of(inputs, graph.nodes, outputs).nodes, dict(zip(inputs, given, strict=True)), builder.add)
    part = builder.graph(given, [made[node] for node in outputs])
    return remember_body(to_jaxpr(part, "branch"), part)


def _pair(p: Any, x: Any) -> Any:
    return lax.cond(p, lambda: (jnp.sin(x), x @ x), lambda: (jnp.cos(x), -x))


@rule(
    lax.cond_p,
    family="loops",
    numerics="exact",
    gain="none",
    fires=(lambda p, x: _pair(p, x)[0], "bool[]", "f32[3, 3]"),
    skips=(_pair, "bool[]", "f32[3, 3]"),
)
def drop_unused_branches(cond: Operation) -> Any:
    """A branch computes only the results that are used. Where the index is known, only one branch is left."""
    if not _is_editable(cond.node):
        return None
    index, *operands = cond.inputs
    graphs, used = [body_graph(branch) for branch in cond.branches], cond.used
    if (choice := uniform_value(index)) is not None and 0 <= choice < len(graphs):
        graph = graphs[int(choice)]
        values = interpret(graph.nodes, dict(zip(graph.inputs, operands, strict=True)), cond.redo)
        return [values[node] for node in graph.outputs]
    if all(used):
        return None
    parts = [
        Graph.of(x.inputs, x.nodes, [y for y, is_used in zip(x.outputs, used, strict=True) if is_used]) for x in graphs
    ]
    read = [i for i in range(len(operands)) if any(part.uses[part.inputs[i]] for part in parts)]
    branches = tuple(_branch(part, [part.inputs[i] for i in read], part.outputs) for part in parts)
    results = iter(lax.cond_p.bind(index, *(operands[i] for i in read), branches=branches))
    return [next(results) if is_used else None for is_used in used]


def _invariant_part(loop: Loop, graph: Graph, operands: Sequence[Node]) -> list[Node]:
    """Returns the values of a branch that could be computed before the loop, and that the rest of it reads."""
    fixed = {node for node, operand in zip(graph.inputs, operands, strict=True) if operand in loop.consts}
    for node in graph.nodes:
        if fixed.issuperset(node.inputs):
            if why := obstacle(node):
                loop.context.decline(node.origin, f"{node.operation[0]} stays in its branch: {why}")
            else:
                fixed.add(node)
    worthy = [node for node in graph.nodes if node in fixed and is_worth_hoisting(node)]
    read = Graph.of([*graph.inputs, *worthy], graph.nodes, graph.outputs).uses
    return [node for node in worthy if read[node]]


def _sometimes(prepare: Any) -> Any:
    def program(a: Any, xs: Any) -> Any:
        step = lambda h, x: (lax.cond(x > 0, lambda: jnp.tanh(prepare(a) @ h), lambda: h + x), None)
        return lax.scan(step, a[0], xs)[0]

    return program


@rule(
    lax.scan_p,
    family="loops",
    numerics="exact",
    fires=(_sometimes(lambda a: jnp.tanh(a @ a) / 32), "f32[32, 32]", "f32[200]"),
    skips=(_sometimes(lambda a: jnp.tanh(a @ a) / 32), "f32[32, 32]", "f32[2]"),
)
@on_loop
def hoist_from_branches(loop: Loop) -> Any:
    """Fixed work in a loop's branch moves before the loop, if it is safe and cheap should the branch never run."""
    model = loop.context.model
    for cond in (x for x in loop.nodes if x.primitive is lax.cond_p and loop.is_counted and _is_editable(x)):
        graphs = [body_graph(branch) for branch in cond.branches]
        parts = [_invariant_part(loop, graph, cond.inputs[1:]) for graph in graphs]
        work = [ancestors(part, graph.inputs.__contains__) for graph, part in zip(graphs, parts, strict=True)]
        seconds = sum(model.total(nodes, part).seconds for nodes, part in zip(work, parts, strict=True))
        if not any(parts) or seconds < CLEAR_GAIN * model.of(cond).seconds:
            continue
        least = model.total(node for node in loop.nodes if node is not cond) + model.kernel(0, model.bytes_of(cond))
        if seconds > CLEAR_GAIN * loop.length * (least.seconds + model.rates["trip_seconds"]):
            loop.context.decline(cond.origin, "invariant work stays in its branch: too costly if that is never taken")
            continue
        hoisted: dict[Node, Any] = {}
        for graph, part, nodes in zip(graphs, parts, work, strict=True):
            given = {x: loop.consts[y] for x, y in zip(graph.inputs, cond.inputs[1:], strict=True) if y in loop.consts}
            values = loop.evaluate(nodes, given)
            hoisted |= {node: loop.constant(values[node]) for node in part}
        branches = tuple(_branch(graph, [*graph.inputs, *hoisted], graph.outputs) for graph in graphs)
        results = lax.cond_p.bind(*map(loop.view, cond.inputs), *hoisted.values(), branches=branches)
        for user in loop.users[cond]:
            loop.replace(user, results[user.index])
        return loop.rebuilt()
