"""Finds the axes along which a loop or a branch treats each row by itself, as it does the batch axis of a `vmap`."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

from jaxshape.compat.loops import scan_layout, split_while_inputs
from jaxshape.ir.builder import body_graph
from jaxshape.ir.graph import Graph, Node, constant_p
from jaxshape.ir.indexing import Axes

ValueAxis: TypeAlias = tuple[Node, int | None]  # a value and the axis of its part; None for all of it
Sources: TypeAlias = Callable[[Node, int, int], Axes | None]  # (value, axis, rows) -> the axes of its operands


class Body(NamedTuple):
    graph: Graph
    operands: list[int]  # the place of each of its inputs among the operation's operands
    is_test: bool = False  # the condition of a `while`, which must be the same for all parts


class BodyLayout(NamedTuple):
    """How the operands and results of a `scan`, `while` or `cond` connect to its bodies."""

    bodies: list[Body]
    carried: dict[int, int]  # from the place of a result to that of the operand which it starts from
    stacked_operands: range  # those with a leading axis of time, which their bodies do not see
    stacked_results: range


def body_layout(node: Node) -> BodyLayout:
    places, results, none = list(range(len(node.inputs))), len(node.avals), range(0)
    if node.primitive.name == "cond":
        return BodyLayout([Body(body_graph(branch), places[1:]) for branch in node.branches], {}, none, none)
    if node.primitive.name == "while":
        tested, consts, carry = split_while_inputs(node.params, places)
        test = Body(body_graph(node.cond_jaxpr), tested + carry, is_test=True)
        return BodyLayout([test, Body(body_graph(node.body_jaxpr), consts + carry)], dict(enumerate(carry)), none, none)
    _, carry, xs = scan_layout(node.params).split_inputs(places)
    stacked = range(len(places) - len(xs), len(places)), range(len(carry), results)
    return BodyLayout([Body(body_graph(node.jaxpr), places)], dict(enumerate(carry)), *stacked)


class AxisPath(NamedTuple):
    """Where one axis lies in each operand and result, by position, and in the values that each body computes."""

    operands: dict[int, int | None]
    results: dict[int, int | None]
    needed: list[set[ValueAxis]]


def axis_paths(node: Node, sources: Sources) -> Iterator[AxisPath]:
    """Yields a path for each axis of the largest result that can be followed back through all bodies."""
    layout = body_layout(node)
    if any(body.is_test and body.graph.outputs[0].ndim for body in layout.bodies):
        return  # a `while` with a test for each example selects its carries by it, which no body shows
    places = sorted(range(len(node.avals)), key=lambda place: -node.avals[place].size)
    for axis, rows in enumerate(node.avals[places[0]].shape if places else ()):
        path = _extended(layout, AxisPath({}, {}, [set() for _ in layout.bodies]), places[0], axis, rows, sources)
        for place in places:
            if path and place not in path.results:
                choices = [*(at for at, size in enumerate(node.avals[place].shape) if size == rows), None]
                path = next(filter(None, (_extended(layout, path, place, at, rows, sources) for at in choices)), None)
        if path:
            yield path


def _extended(
    layout: BodyLayout, known: AxisPath, result: int, axis: int | None, rows: int, sources: Sources
) -> AxisPath | None:
    """Returns the path with one more result followed back, also around the loop. None if two axes conflict."""
    path = AxisPath(dict(known.operands), dict(known.results), [set(needed) for needed in known.needed])
    started = {operand: place for place, operand in layout.carried.items()}
    entries = [dict(zip(body.graph.inputs, body.operands, strict=True)) for body in layout.bodies]
    results = [(result, axis)]
    pending: list[tuple[int, Any, int | None]] = [
        (index, body.graph.outputs[0], None) for index, body in enumerate(layout.bodies) if body.is_test
    ]
    while results or pending:
        if results:
            place, axis = results.pop()
            if path.results.setdefault(place, axis) != axis or (axis == 0 and place in layout.stacked_results):
                return None
            if place in layout.carried and path.operands.setdefault(layout.carried[place], axis) != axis:
                return None
            inner = inside(axis, place in layout.stacked_results)
            pending += [
                (i, body.graph.outputs[place], inner) for i, body in enumerate(layout.bodies) if not body.is_test
            ]
            continue
        index, value, axis = pending.pop()
        if (value, axis) in path.needed[index]:
            continue
        path.needed[index].add((value, axis))
        if value in entries[index]:
            place = entries[index][value]
            outer = axis + 1 if axis is not None and place in layout.stacked_operands else axis
            if path.operands.setdefault(place, outer) != outer:
                return None
            results += [(started[place], axis)] if place in started else []
        elif axis is None:
            pending += [(index, operand, None) for operand in value.inputs]
        elif value.primitive is not constant_p:
            if (axes := sources(value, axis, rows)) is None:
                return None
            pending += [(index, *key) for key in zip(value.producer.inputs, axes, strict=True)]
    return path


def inside(axis: int | None, is_stacked: bool) -> int | None:
    """Returns the axis as a body sees it: a scan's body lacks the leading axis of stacked operands and results."""
    return axis - 1 if axis is not None and is_stacked else axis
