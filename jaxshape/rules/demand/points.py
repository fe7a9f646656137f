"""Computes only the entries that a gather picks along several axes at once, such as a diagonal."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxshape.analysis.axes import index_along
from jaxshape.analysis.constants import uniform_value
from jaxshape.analysis.meeting import differ_and_meet
from jaxshape.analysis.parts import bind
from jaxshape.analysis.progressions import run_of
from jaxshape.analysis.sizes import is_static
from jaxshape.analysis.structure import carried_axes, one_hots, varying_axes
from jaxshape.ir.graph import Graph, Node, ancestors
from jaxshape.ir.properties import ELEMENTWISE, REDUCTIONS, named
from jaxshape.rewrite.context import Context
from jaxshape.rewrite.editor import Editor
from jaxshape.rewrite.rule import graph_rule, rule
from jaxshape.rewrite.values import Value

_ENTRY_BY_ENTRY = ELEMENTWISE | REDUCTIONS | named("broadcast_in_dim transpose iota")
_SPARSE = 8  # times fewer entries, since each costs a gather from every operand
_MIN_ENTRIES = 4096
_MAX_READINGS = 8  # of one value, each of which repeats its operation
_MIN_MASKED = 16  # a mask reads a shorter axis faster than a gather picks from it
_WORTHWHILE = 0.05  # of the graph's time

Picks = tuple[int | None, ...]  # for each axis of a value, the axis of the gathered table whose places it takes
Region = dict[Node, list[Picks]]  # last operation first


@graph_rule(
    family="points",
    numerics="real",
    gain="estimated",
    fires=(lambda a, b: jnp.diag(jnp.exp(a @ b)), "f32[64, 8]", "f32[8, 64]"),
    skips=(lambda a, b: jnp.diag(jnp.cumsum(a @ b, 0)), "f32[64, 8]", "f32[8, 64]"),
)
def compute_used_entries(graph: Graph, context: Context) -> Graph | None:
    """f(x, y)[i, j] = f(x[i, j], y[i, j]), for as far back as the work is entry by entry and has no other reader."""
    sketch, replacements = Editor(Graph((), (), ()), context), {}
    groups = _groups(_regions(graph))
    least = _WORTHWHILE * context.model.of_graph(graph).seconds if groups else 0
    for regions in groups:
        work = list(dict.fromkeys(node for region in regions.values() for node in region))
        if all(node.primitive in (lax.broadcast_in_dim_p, lax.transpose_p) for node in work):
            continue
        if any(differ_and_meet(graph, _readings(node, regions)) for node in work if _rounds_by_shape(node)):
            context.decline(next(iter(regions)).origin, "entries that meet again would be rounded in two ways")
            continue
        results = {}
        for gather, region in regions.items():
            with sketch.tracing(gather.origin):
                results[gather] = sketch.typed(_entries(gather, region, sketch), gather.aval)
        old, new = [*regions, *work], ancestors(results.values(), lambda node: node in graph.uses)
        before, after = context.model.total(old), context.model.total(new)
        is_worthwhile = before.seconds - after.seconds >= least
        if is_worthwhile and context.model.prefers(old, new, (list(results), list(results.values()))):
            detail = f"{len(work)} operations compute {sum(x.size for x in regions)} of {gather.inputs[0].size} entries"
            context.record(gather.origin, before, after, detail)
            replacements.update(results)
    return Editor(graph, context).spliced(replacements) if replacements else None


def _rounds_by_shape(node: Node) -> bool:
    return node.primitive in (lax.reduce_sum_p, lax.reduce_prod_p) and jnp.issubdtype(node.dtype, jnp.inexact)


def _readings(node: Node, regions: Mapping[Node, Region]) -> dict[Node, int]:
    """The gathers that compute entries of a value for themselves, each with their number."""
    return {gather: gather.size for gather, region in regions.items() if node in region}


@rule(
    lax.reduce_sum_p,
    family="points",
    gain="none",
    fires=(lambda x: jnp.trace(jnp.exp(x)), "f32[64, 64]"),
    skips=(jnp.trace, "f32[64, 64]"),
)
def pick_diagonal_for_trace(total: Value) -> Any:
    """sum(f(x) one_hot(i)) = sum(f(x)[i]). JAX writes a trace so too. Under a mask, all of f(x) is computed."""
    (masked,) = total.inputs
    if masked.primitive is lax.select_n_p and len(masked.inputs) == 3 and uniform_value(masked.inputs[1]) == 0:
        pairs = [masked.inputs[::2]]
    else:
        pairs = [masked.inputs, masked.inputs[::-1]] if masked.primitive is lax.mul_p else []
    for mask, x in pairs:
        is_work = x.primitive in ELEMENTWISE and x.uses == masked.uses == 1 and x.shape == masked.shape
        for axis, listed, views in _marked_places(mask) if is_work and is_static(x.shape) and x.size else ():
            if axis in total.axes and mask.shape[axis] >= _MIN_MASKED:
                places = jnp.broadcast_to(listed.astype(np.int32), views[0].shape)
                for view in views[1:]:
                    (places,) = bind(view.node, [places])
                rows = sorted(varying_axes(mask.node) - {axis})
                return lax.reduce_sum(_along(x, axis, rows, places), total.axes)


def _marked_places(mask: Value) -> Iterator[tuple[int, Value, list[Value]]]:
    """Each axis along which a mask is `places == arange(n)`, with those places, and the test and its views."""
    if mask.primitive is lax.convert_element_type_p:
        yield from _marked_places(mask.inputs[0])
    elif (carried := carried_axes(mask.node)) is not None:
        yield from ((carried[axis], places, [*views, mask]) for axis, places, views in _marked_places(mask.inputs[0]))
    elif mask.primitive is lax.eq_p and mask.inputs[0].dtype in (np.int32, np.uint32):
        yield from ((axis, mask.view(places), [mask]) for places, axis, _ in one_hots(mask.node))


def _along(x: Any, axis: int, rows: Sequence[int], places: Any) -> Any:
    """The places change along the axes `rows` alone. One that is out of range gives zero."""
    listed = lax.slice(places, [0] * x.ndim, [size if at in rows else 1 for at, size in enumerate(x.shape)])
    whole = tuple(at for at in range(x.ndim) if at not in rows)
    numbers = lax.GatherDimensionNumbers(whole, (), (axis,), tuple(rows), tuple(range(len(rows))))
    sizes = [1 if at in (axis, *rows) else size for at, size in enumerate(x.shape)]
    return lax.gather(x, lax.squeeze(listed, whole)[..., None], numbers, sizes, mode="fill", fill_value=0)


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


def _regions(graph: Graph) -> dict[Node, Region]:
    """For each gather, the work behind it that nothing but such gathers needs."""
    regions: dict[Node, Region] = {}
    asked: dict[Node, dict[tuple[Node, Picks], None]] = defaultdict(dict)
    reads: Counter[Node] = Counter()
    for node in reversed(graph.nodes if lax.gather_p in graph.primitives else ()):
        is_private = node in asked and reads[node] == graph.uses[node] and len(asked[node]) <= _MAX_READINGS
        if node.primitive is lax.gather_p and _picks_few_entries(node):
            asked[node.inputs[0]][node, _table_picks(node)] = None
            reads[node.inputs[0]] += 1
        elif is_private and node.primitive in _ENTRY_BY_ENTRY and all(_passes(node, x) for _, x in asked[node]):
            reads.update(node.inputs)
            for gather, picks in asked[node]:
                regions.setdefault(gather, {}).setdefault(node, []).append(picks)
                for operand, needed in _operands(node, picks):
                    asked[operand][gather, needed] = None
    return regions


def _groups(regions: dict[Node, Region]) -> list[dict[Node, Region]]:
    """Regions that overlap are taken or left as one."""
    groups: dict[Node, dict[Node, Region]] = {}
    for gather, region in regions.items():
        joined = {gather: region}
        for other in {id(groups[node]): groups[node] for node in region if node in groups}.values():
            joined.update(other)
        groups.update((node, joined) for member in joined.values() for node in member)
    return list({id(group): group for group in groups.values()}.values())


def _passes(node: Node, picks: Picks) -> bool:
    """What varies along one picked axis alone has no more entries than that axis, and is computed whole."""
    axes = [axis for axis, picked in enumerate(picks) if picked is not None]
    return len(axes) > 1 and all(index_along(node, axis) for axis in axes)


def _passed(node: Node, picks: Picks) -> list[Picks]:
    """What is needed of each operand."""
    needs: list[list[int | None]] = [[None] * operand.ndim for operand in node.inputs]
    for axis, picked in enumerate(picks):
        if picked is not None and (index := index_along(node, axis)):
            for need, source in zip(needs, index.operands, strict=True):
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
        filling = lax.full_like(result, gather.fill_value)
        result = jnp.where(lax.expand_dims(is_inside, range(1, result.ndim)), result, filling)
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
