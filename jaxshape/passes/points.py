"""Computes only the entries that a gather picks along several axes at once, such as a diagonal."""

import heapq
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxshape.analysis.axes import passage_to
from jaxshape.analysis.constants import uniform_value
from jaxshape.analysis.parts import bind
from jaxshape.analysis.progressions import run_of
from jaxshape.analysis.sizes import is_static, known_at_most
from jaxshape.analysis.structure import identity_axes
from jaxshape.ir.graph import Graph, Node, ancestors
from jaxshape.ir.properties import ELEMENTWISE, REDUCTIONS, named
from jaxshape.rewrite.context import Context
from jaxshape.rewrite.editor import Editor
from jaxshape.rewrite.rule import graph_rule, rule
from jaxshape.rewrite.values import Value

_ENTRY_BY_ENTRY = ELEMENTWISE | REDUCTIONS | named("broadcast_in_dim transpose iota")
_SPARSE = 8  # times fewer entries, since each costs a gather from every operand
_MIN_ENTRIES = 4096
_MIN_DIAGONAL = 16  # a mask reads a smaller matrix faster than a gather picks from it

Picks = tuple[int | None, ...]  # for each axis of a value, the axis of the gathered table whose places it takes
Region = dict[Node, list[Picks]]  # last operation first


@graph_rule(
    numerics="real",
    gain="estimated",
    fires=(lambda a, b: jnp.diag(jnp.exp(a @ b)), "f32[64, 8]", "f32[8, 64]"),
    skips=(lambda a, b: jnp.diag(jnp.cumsum(a @ b, 0)), "f32[64, 8]", "f32[8, 64]"),
)
def compute_used_entries(graph: Graph, context: Context) -> Graph | None:
    """f(x, y)[i, j] = f(x[i, j], y[i, j]), for as far back as the work is entry by entry and has no other reader."""
    gathers = [node for node in graph.nodes if node.primitive is lax.gather_p and _picks_few_entries(node)]
    places = {node: place for place, node in enumerate(graph.nodes)} if gathers else {}
    sketch, replacements = Editor(Graph((), (), ()), context), {}
    for gather in gathers:
        region = _region(gather, graph, places)
        if all(node.primitive in (lax.broadcast_in_dim_p, lax.transpose_p) for node in region):
            continue
        with sketch.tracing(gather.origin):
            result = sketch.typed(_entries(gather, region, sketch), gather.aval)
        old, new = [gather, *region], ancestors([result], lambda node: node in graph.uses)
        if context.model.prefers(old, new, ([gather], [result])):
            detail = f"{len(region)} operations compute {gather.size} of {gather.inputs[0].size} entries"
            context.record(gather.origin, context.model.total(old), context.model.total(new), detail)
            replacements[gather] = result
    return Editor(graph, context).spliced(replacements) if replacements else None


@rule(
    lax.reduce_sum_p,
    gain="none",
    fires=(lambda x: jnp.trace(jnp.exp(x)), "f32[64, 64]"),
    skips=(jnp.trace, "f32[64, 64]"),
)
def pick_diagonal_for_trace(total: Value) -> Any:
    """trace(f(x)) = sum(diagonal(f(x))). JAX writes it, and einsum's diagonal, with a mask over all of f(x)."""
    (masked,) = total.inputs
    if masked.primitive is not lax.select_n_p or len(masked.inputs) != 3 or uniform_value(masked.inputs[1]) != 0:
        return None
    mask, _, x = masked.inputs
    axes = sorted(identity_axes(mask) or ())
    is_summed = not set(axes).isdisjoint(total.axes) and known_at_most(_MIN_DIAGONAL, x.shape[axes[0]])
    if is_summed and x.primitive in ELEMENTWISE and x.uses == masked.uses == 1:
        places = lax.iota(np.int32, x.shape[axes[0]])
        diagonal = jnp.moveaxis(x, axes, (0, 1)).at[places, places].get(mode="promise_in_bounds")
        kept, gone = sorted(axes, key=total.axes.__contains__)
        summed = [axis - (axis > gone) for axis in total.axes if axis != gone]
        return lax.reduce_sum(jnp.moveaxis(diagonal, 0, kept - (kept > gone)), summed)


def _picked_axes(gather: Node) -> list[int]:
    return sorted((*gather.dimension_numbers.start_index_map, *gather.dimension_numbers.operand_batching_dims))


def _picks_few_entries(gather: Node) -> bool:
    (table, indices), picked = gather.inputs, _picked_axes(gather)
    if len(picked) < 2 or not is_static((*table.shape, *indices.shape)) or indices.dtype.name not in ("int32", "int64"):
        return False
    is_plain = gather.slice_sizes == tuple(1 if axis in picked else size for axis, size in enumerate(table.shape))
    return is_plain and 0 < _SPARSE * gather.size <= table.size >= _MIN_ENTRIES


def _table_picks(gather: Node) -> Picks:
    return tuple(axis if axis in _picked_axes(gather) else None for axis in range(gather.inputs[0].ndim))


def _region(gather: Node, graph: Graph, places: Mapping[Node, int]) -> Region:
    region: Region = {}
    asked: dict[Node, dict[Picks, None]] = defaultdict(dict)
    reads: dict[Node, int] = defaultdict(int)
    pending: list[int] = []

    def ask(node: Node, picks: Sequence[Picks]) -> None:
        if node in places and not reads[node]:
            heapq.heappush(pending, -places[node])
        asked[node].update(dict.fromkeys(picks))
        reads[node] += 1

    ask(gather.inputs[0], [_table_picks(gather)])
    while pending:
        node = graph.nodes[-heapq.heappop(pending)]
        is_private = reads[node] == graph.uses[node]
        if is_private and node.primitive in _ENTRY_BY_ENTRY and all(_passes(node, x) for x in asked[node]):
            region[node] = list(asked[node])
            for operand, *picks in zip(node.inputs, *(_passed(node, x) for x in region[node]), strict=True):
                ask(operand, picks)
    return region


def _passes(node: Node, picks: Picks) -> bool:
    """What varies along one picked axis alone has no more entries than that axis, and is computed whole."""
    axes = [axis for axis, picked in enumerate(picks) if picked is not None]
    return len(axes) > 1 and all(passage_to(node, axis) for axis in axes)


def _passed(node: Node, picks: Picks) -> list[Picks]:
    """What is needed of each operand."""
    needs: list[list[int | None]] = [[None] * operand.ndim for operand in node.inputs]
    for axis, picked in enumerate(picks):
        if picked is not None and (passage := passage_to(node, axis)):
            for need, source in zip(needs, passage.operands, strict=True):
                if source is not None:
                    need[source] = picked
    return list(map(tuple, needs))


def _entries(gather: Node, region: Region, sketch: Editor) -> Any:
    """The region runs on one entry, whose axes have the size 1, and is mapped over all that are picked."""
    places, is_inside = _places(gather, sketch)
    steps = [(node, picks) for node in reversed(region) for picks in region[node]]
    leaves = list(dict.fromkeys(key for step in steps for key in _operands(*step) if key[0] not in region))

    def entry(taken: Sequence[Any], place: Mapping[int, Any]) -> Any:
        values = {key: sketch.view(key[0]) if x is None else x for key, x in zip(leaves, taken, strict=True)}
        for node, picks in steps:
            shape = tuple(size if picked is None else 1 for size, picked in zip(node.shape, picks, strict=True))
            if node.primitive is lax.iota_p and (picked := picks[node.dimension]) is not None:
                values[node, picks] = lax.broadcast(place[picked].astype(node.dtype), shape)
            else:
                resized = {"shape": shape} if "shape" in node.params else {}
                (values[node, picks],) = bind(node, [values[key] for key in _operands(node, picks)], **resized)
        return values[gather.inputs[0], _table_picks(gather)]

    result = jax.vmap(entry)([_taken(sketch.view(x), picks, places) for x, picks in leaves], places)
    if is_inside is not None:
        result = jnp.where(lax.expand_dims(is_inside, range(1, result.ndim)), result, gather.fill_value)
    windows = gather.dimension_numbers.offset_dims
    positions = gather.inputs[1].shape[:-1]
    result = result.reshape(*positions, *(gather.shape[axis] for axis in windows))
    return jnp.moveaxis(result, range(len(positions), gather.ndim), windows).astype(gather.dtype)


def _operands(node: Node, picks: Picks) -> list[tuple[Node, Picks]]:
    return list(zip(node.inputs, _passed(node, picks), strict=True))


def _places(gather: Node, sketch: Editor) -> tuple[dict[int, Any], Any]:
    """For each picked axis, a flat list of places within it. And where the gather fills, which of them were so."""
    (table, indices), numbers = gather.inputs, gather.dimension_numbers
    counted = lambda axis: lax.broadcasted_iota(np.int32, indices.shape[:-1], axis).ravel()
    places = dict(zip(numbers.operand_batching_dims, map(counted, numbers.start_indices_batching_dims), strict=True))
    tests = []
    for column, axis in enumerate(numbers.start_index_map):
        if run := run_of(indices, column, table.shape[axis]):  # stays a count, so that a diagonal is known for one
            start, stride, along = run
            steps = jnp.zeros(math.prod(indices.shape[:-1]), np.int32) if along is None else counted(along)
            places[axis] = start + stride * steps
        else:
            listed = sketch.view(indices)[..., column].ravel()
            places[axis] = jnp.clip(listed, 0, table.shape[axis] - 1).astype(np.int32)
            tests.append(places[axis] == listed)
    fills = tests and gather.mode == lax.GatherScatterMode.FILL_OR_DROP
    return places, jnp.stack(tests).all(0) if fills else None


def _taken(x: Any, picks: Picks, places: Mapping[int, Any]) -> Any:
    """None if all of `x` is needed for each entry."""
    axes = [axis for axis, picked in enumerate(picks) if picked is not None]
    if not axes:
        return None
    columns = lax.concatenate([places[picked][:, None] for picked in picks if picked is not None], 1)
    numbers = lax.GatherDimensionNumbers(tuple(range(1, x.ndim - len(axes) + 1)), tuple(axes), tuple(axes))
    sizes = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    return lax.gather(x, columns, numbers, sizes, mode="promise_in_bounds").reshape(-1, *sizes)
