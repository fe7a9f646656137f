"""How an axis passes through a loop or a branch whose bodies treat its rows alike, as those of a `vmap` do."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

from jaxshape.compat.loops import scan_layout, split_while_inputs
from jaxshape.ir.builder import body_graph
from jaxshape.ir.graph import Graph, Node, constant_p
from jaxshape.ir.indexing import Axes

Cut: TypeAlias = tuple[Node, int | None]  # a value and the axis of its part; None for all of it
Sources: TypeAlias = Callable[[Node, int, int], Axes | None]  # (value, axis, rows) -> the axes of its operands


class Body(NamedTuple):
    graph: Graph
    operands: list[int]  # the place of each of its inputs among the operation's operands
    is_test: bool = False  # the condition of a `while`, which must be the same for all parts


class Wiring(NamedTuple):
    bodies: list[Body]
    carried: dict[int, int]  # from the place of a result to that of the operand which it starts from
    stacked_operands: range  # those with a leading axis of time, which their bodies do not see
    stacked_results: range


def wiring(node: Node) -> Wiring:
    places, results, none = list(range(len(node.inputs))), len(node.avals), range(0)
    if node.primitive.name == "cond":
        return Wiring([Body(body_graph(branch), places[1:]) for branch in node.branches], {}, none, none)
    if node.primitive.name == "while":
        tested, consts, carry = split_while_inputs(node.params, places)
        test = Body(body_graph(node.cond_jaxpr), tested + carry, is_test=True)
        return Wiring([test, Body(body_graph(node.body_jaxpr), consts + carry)], dict(enumerate(carry)), none, none)
    _, carry, xs = scan_layout(node.params).split_inputs(places)
    stacked = range(len(places) - len(xs), len(places)), range(len(carry), results)
    return Wiring([Body(body_graph(node.jaxpr), places)], dict(enumerate(carry)), *stacked)


class Flow(NamedTuple):
    """The axis of each operand and result, by place, and the parts that each body has to compute."""

    operands: dict[int, int | None]
    results: dict[int, int | None]
    cuts: list[set[Cut]]


def flows(node: Node, sources: Sources) -> Iterator[Flow]:
    """One for each axis of the largest result on which all the others can agree."""
    wires = wiring(node)
    if any(body.is_test and body.graph.outputs[0].ndim for body in wires.bodies):
        return  # a `while` with a test for each example selects its carries by it, which no body shows
    places = sorted(range(len(node.avals)), key=lambda place: -node.avals[place].size)
    for axis, rows in enumerate(node.avals[places[0]].shape if places else ()):
        flow = _extended(wires, Flow({}, {}, [set() for _ in wires.bodies]), places[0], axis, rows, sources)
        for place in places:
            if flow and place not in flow.results:
                choices = [*(at for at, size in enumerate(node.avals[place].shape) if size == rows), None]
                flow = next(filter(None, (_extended(wires, flow, place, at, rows, sources) for at in choices)), None)
        if flow:
            yield flow


def _extended(wires: Wiring, known: Flow, result: int, axis: int | None, rows: int, sources: Sources) -> Flow | None:
    """Follows one more result back through the bodies, and around the loop. None if two needs conflict."""
    flow = Flow(dict(known.operands), dict(known.results), [set(cuts) for cuts in known.cuts])
    started = {operand: place for place, operand in wires.carried.items()}
    entries = [dict(zip(body.graph.inputs, body.operands, strict=True)) for body in wires.bodies]
    results = [(result, axis)]
    pending: list[tuple[int, Any, int | None]] = [
        (index, body.graph.outputs[0], None) for index, body in enumerate(wires.bodies) if body.is_test
    ]
    while results or pending:
        if results:
            place, axis = results.pop()
            if flow.results.setdefault(place, axis) != axis or (axis == 0 and place in wires.stacked_results):
                return None
            if place in wires.carried and flow.operands.setdefault(wires.carried[place], axis) != axis:
                return None
            inner = inside(axis, place in wires.stacked_results)
            pending += [
                (i, body.graph.outputs[place], inner) for i, body in enumerate(wires.bodies) if not body.is_test
            ]
            continue
        index, value, axis = pending.pop()
        if (value, axis) in flow.cuts[index]:
            continue
        flow.cuts[index].add((value, axis))
        if value in entries[index]:
            place = entries[index][value]
            outer = axis + 1 if axis is not None and place in wires.stacked_operands else axis
            if flow.operands.setdefault(place, outer) != outer:
                return None
            results += [(started[place], axis)] if place in started else []
        elif axis is None:
            pending += [(index, operand, None) for operand in value.inputs]
        elif value.primitive is not constant_p:
            if (axes := sources(value, axis, rows)) is None:
                return None
            pending += [(index, *cut) for cut in zip(value.producer.inputs, axes, strict=True)]
    return flow


def inside(axis: int | None, is_stacked: bool) -> int | None:
    """An axis of an operand or result, as a body sees it."""
    return axis - 1 if axis is not None and is_stacked else axis
