"""How the operands and results of a `scan`, `while` or `cond` connect to its bodies.

Here a *place* numbers the operands and then the results, in one sequence.
"""

from collections.abc import Sequence
from typing import NamedTuple

from jaxshape.compat.loops import scan_layout, split_while_inputs
from jaxshape.ir.builder import body_graph
from jaxshape.ir.graph import Graph, Node

CONTROL_FLOW = ("scan", "while", "cond")


class Body(NamedTuple):
    graph: Graph
    inputs: Sequence[int]  # the place that each stands for
    outputs: Sequence[int]  # empty for the test of a `while`


class BodyLayout(NamedTuple):
    bodies: list[Body]
    carried: Sequence[int] = ()  # the operands from which the first results start
    stacked: Sequence[int] = ()  # the places with a leading axis of time, which the body does not see


def body_layout(node: Node) -> BodyLayout:
    count = len(node.inputs)
    operands, results = list(range(count)), range(count, count + len(node.avals))
    if node.primitive.name == "cond":
        return BodyLayout([Body(body_graph(branch), operands[1:], results) for branch in node.branches])
    if node.primitive.name == "while":
        tested, consts, carry = split_while_inputs(node.params, operands)
        test = Body(body_graph(node.cond_jaxpr), tested + carry, ())
        return BodyLayout([test, Body(body_graph(node.body_jaxpr), consts + carry, results)], carry)
    _, carry, xs = scan_layout(node.params).split_inputs(operands)
    return BodyLayout([Body(body_graph(node.jaxpr), operands, results)], carry, [*xs, *results[len(carry) :]])
