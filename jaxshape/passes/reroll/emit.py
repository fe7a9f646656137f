"""Writes the graph anew, with a scan for each planned loop."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxshape.ir import compat
from jaxshape.ir.export import bind
from jaxshape.ir.graph import Graph, Node, constant_p
from jaxshape.passes.reroll.labels import offsets
from jaxshape.passes.reroll.loop import Column, Program, operands
from jaxshape.passes.reroll.plan import Plan, Planner, Rows, Table
from jaxshape.passes.reroll.windows import Windows
from jaxshape.rewrite.context import Context
from jaxshape.rewrite.editor import Editor

# Up to this size, an input is rearranged so that the scan runs along it, which lets other rules batch the
# work on it. A larger one is indexed where it lies.
_REARRANGED_BYTES = 1 << 20

Reader = tuple[Any, Callable[[Any], Any]]  # what to scan along, and how a trip gets its value from that


class Emitter:
    def __init__(self, graph: Graph, context: Context) -> None:
        self._editor = Editor(graph, context)
        self._stacks: dict[Column, Any] = {}

    def emit(self, program: Program, planner: Planner) -> Graph:
        editor, ending = self._editor, {plan.loop.stop - 1: plan for plan in planner.plans}
        for node in editor.graph.nodes:
            if node.primitive is constant_p:
                editor.copy(node)
        for place, node in enumerate(program.operations):
            if program.first_place[node] == place and node in planner.needed and node not in planner.owner:
                for old in (node, *program.results.get(node, ())):
                    editor.copy(old)
            if plan := ending.get(place):
                self._emit_loop(plan, planner.needed)
        return editor.finish()

    def _emit_loop(self, plan: Plan, needed: set[Node]) -> None:
        editor = self._editor
        if not plan.computed and not plan.stacked and not plan.final:
            finals = {}
        else:
            with editor.tracing(origin_of(plan)):
                finals = self._scan(plan)
        for node, (column, trip) in plan.loop.home.items():
            if node in plan.exported:
                with editor.tracing(node.origin):
                    is_final = column not in plan.stacked
                    editor.replace(node, finals[column] if is_final else _row(self._stacks[column], trip))
            elif node in needed:
                editor.copy(node)

    def _scan(self, plan: Plan) -> dict[Column, Any]:
        """Adds the scan and its stacked results, and returns the values of the last trip."""
        value = self._editor.value
        readers = {column: self._reader(column, feed) for column, feed in plan.fed.items()}
        indices = {column: _index_reader([offsets(x) for x in column]) for column in plan.computed if _moves(column)}
        handed_on = [carry.following for carry in plan.carried.values()]
        initial = [value(carry.initial) for carry in plan.carried.values()]
        for column in plan.final:
            if column not in handed_on and column not in plan.stacked:
                handed_on.append(column)
                initial.append(jnp.zeros_like(column[0].aval))
        initial = [_typed(x, column) for x, column in zip(initial, handed_on, strict=True)]

        def body(carries: list[Any], xs: Any) -> tuple[list[Any], list[Any]]:
            known = dict(zip(plan.carried, carries, strict=False))
            for column in plan.invariant:
                known[column] = bind(column[0], ()) if _is_scalar_constant(column[0]) else value(column[0])
            fed = {column: (read, x) for (column, (_, read)), x in zip(readers.items(), xs[0], strict=True)}
            starts = {column: read(x) for (column, (_, read)), x in zip(indices.items(), xs[1], strict=True)}
            for column in _in_order(plan):
                if column in fed:
                    read, x = fed[column]
                    known[column] = read(x)
                else:
                    known[column] = _compute(column, [known[x] for x in operands(column)], starts.get(column))
            return [_typed(known[x], x) for x in handed_on], [known[x] for x in plan.stacked]

        xs = [[x for x, _ in group.values()] for group in (readers, indices)]
        finals, stacks = lax.scan(body, initial, xs, length=plan.loop.trips)
        self._stacks.update(zip(plan.stacked, stacks, strict=True))
        return dict(zip(handed_on, finals, strict=True))

    def _reader(self, column: Column, feed: Windows | Rows | Table) -> Reader:
        if isinstance(feed, Table):
            return _table(column, self._editor.value), lambda x: x
        if isinstance(feed, Windows):
            return _window_reader(self._editor.value(feed.array), feed.starts, feed.sizes, column[0].shape)
        if feed.source not in self._stacks:
            self._stacks[feed.source] = jnp.stack([self._editor.value(node) for node in feed.source])
        others = {trip: self._editor.value(column[trip]) for trip, row in enumerate(feed.rows) if row is None}
        return _row_reader(self._stacks[feed.source], feed.rows, others)


def origin_of(plan: Plan) -> Any:
    return next(iter(plan.loop.columns))[0].origin


def _in_order(plan: Plan) -> list[Column]:
    """The fed and the computed columns in the order of the source, which inner loops are found by."""
    order: dict[Column, None] = {}
    pending = [x for x in reversed((*plan.loop.columns, *plan.fed)) if x in plan.computed or x in plan.fed]
    while pending:
        needs = operands(pending[-1]) if pending[-1] in plan.computed else []
        if missing := [x for x in needs if x not in order and (x in plan.computed or x in plan.fed)]:
            pending += reversed(missing)
        else:
            order[pending.pop()] = None
    return list(order)


def _moves(column: Column) -> bool:
    return offsets(column[0]) is not None and len(set(map(offsets, column))) > 1


def _compute(column: Column, inputs: Sequence[Any], starts: Sequence[Any] | None) -> Any:
    node = column[-1]
    if starts is None:
        return bind(node, inputs)
    with compat.located_at(node.origin.inlined_source_info):
        if node.primitive is lax.slice_p:
            return lax.dynamic_slice(inputs[0], starts, node.shape, allow_negative_indices=False)
        padding = lax.broadcast(inputs[1], node.shape)
        return lax.dynamic_update_slice(padding, inputs[0], starts, allow_negative_indices=False)


def _typed(value: Any, column: Column) -> Any:
    return compat.retyped(value, column[-1].aval.update(weak_type=False))


def _is_scalar_constant(node: Node) -> bool:
    return node.primitive is constant_p and compat.is_literal(node.value)


def _row(stack: Any, row: int) -> Any:
    return lax.index_in_dim(stack, row, keepdims=False)


def _table(column: Column, value: Callable[[Node], Any]) -> Any:
    if not isinstance(column[0].dtype, np.dtype) or any(isinstance(x.value, jax.core.Tracer) for x in column):
        return jnp.stack([value(node) for node in column])
    return np.stack([np.asarray(node.value).astype(node.dtype) for node in column])


def _index_reader(starts: Sequence[Any]) -> Reader:
    """Reads a list of indices in each trip, of which those that never change are constants."""
    axes = np.array(starts, np.int32 if np.max(starts) < 2**31 else np.int64).T
    moving = {axis: table for axis, table in enumerate(axes) if np.ptp(table)}
    return moving, lambda found: [found.get(axis, table[0]) for axis, table in enumerate(axes)]


def _window_reader(array: Any, starts: Sequence[Any], sizes: Sequence[int], shape: Sequence[int]) -> Reader:
    if (tiles := _tiles(array, np.array(starts), sizes)) is not None:
        return lax.reshape(tiles, (len(starts), *shape)), lambda x: x
    tables, read = _index_reader(starts)
    return tables, lambda x: lax.dynamic_slice(array, read(x), sizes, allow_negative_indices=False).reshape(shape)


def _tiles(array: Any, starts: np.ndarray, sizes: Sequence[int]) -> Any:
    """The windows along a new first axis, if each adjoins the one before and that needs no large copy."""
    steps = np.diff(starts, axis=0)
    axis = int(np.abs(steps[0]).argmax())
    if (steps != steps[0]).any() or np.count_nonzero(steps[0]) != 1 or abs(steps[0, axis]) != sizes[axis]:
        return None
    low, high = starts.min(0), starts.max(0) + sizes
    is_in_place = axis == 0 and steps[0, 0] > 0 and tuple(high - low) == array.shape
    if not is_in_place and np.prod(high - low) * array.dtype.itemsize > _REARRANGED_BYTES:
        return None
    covered = lax.slice(array, low.tolist(), high.tolist())
    if axis or sizes[0] > 1:
        covered = jnp.moveaxis(covered.reshape(*sizes[:axis], len(starts), *sizes[axis:]), axis, 0)
    return covered if steps[0, axis] > 0 else lax.rev(covered, (0,))


def _row_reader(stack: Any, rows: Sequence[int | None], others: Mapping[int, Any]) -> Reader:
    shape = stack.shape[1:]
    windows = lambda rows: ([(row, *[0] * len(shape)) for row in rows], (1, *shape), shape)
    present = [trip for trip, row in enumerate(rows) if row is not None]
    if not others:
        return _window_reader(stack, *windows(rows))
    first, last = present[0], present[-1] + 1
    if len(present) == last - first > 1 and stack.size * stack.dtype.itemsize <= _REARRANGED_BYTES:
        starts, sizes, _ = windows(rows[first:last])
        if (middle := _tiles(stack, np.array(starts), sizes)) is not None:
            ends = [[other[None] for trip, other in others.items() if (trip < first) == side] for side in (True, False)]
            return lax.concatenate([*ends[0], middle, *ends[1]], 0), lambda x: x
    xs, read = _window_reader(stack, *windows([rows[first] if row is None else row for row in rows]))

    def read_or_other(x: Any) -> Any:
        value = read(x[0])
        for trip, other in others.items():
            value = lax.select(x[1] == trip, other, value)
        return value

    return (xs, np.arange(len(rows), dtype=np.int32)), read_or_other
