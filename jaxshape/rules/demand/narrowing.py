"""Computes only the rows that a slice or a gather keeps."""

from collections import defaultdict
from itertools import combinations
from math import gcd
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxshape.analysis.axes import extent, index_along, result_place
from jaxshape.analysis.meeting import differ_and_meet
from jaxshape.analysis.parts import Part, bind, needs_range, on_part
from jaxshape.analysis.sizes import is_static
from jaxshape.backends.cost import FUSED, NOTICEABLE, Cost, CostModel
from jaxshape.ir.graph import Graph, Node, result_p
from jaxshape.ir.indexing import Index
from jaxshape.ir.properties import named
from jaxshape.rewrite.context import Context
from jaxshape.rewrite.editor import Editor
from jaxshape.rewrite.rule import graph_rule

_CUTS = named("slice dynamic_slice gather")
_MAX_SHARE = 0.75  # of a value's rows, over all its readers
_MAX_SELECTIONS = 4  # for one value, each of which repeats its operation


class Rows(NamedTuple):
    """`count` of `extent` rows. Equal selections are one, so that their work is shared."""

    extent: int
    count: int  # type: ignore[assignment]
    start: int | Node  # for a gather, its indices
    stride: int = 1
    column: int | None = None  # of a gather's indices

    @property
    def is_range(self) -> bool:
        return self.stride == 1 and self.column is None


class Demand(NamedTuple):
    rows: Rows
    axis: int


Narrowed = dict[Node, dict[tuple[Rows, Index], None]]  # for each operation, the parts that replace it


@graph_rule(
    family="narrowing",
    numerics="real",
    gain="estimated",
    fires=(lambda x, w: jnp.tanh(x @ w)[-2:], "f32[256, 64]", "f32[64, 64]"),
    skips=(lambda x, w: jnp.cumsum(x @ w, 0)[-2:], "f32[256, 64]", "f32[64, 64]"),
)
def narrow_to_used_rows(graph: Graph, context: Context) -> Graph | None:
    """f(x)[rows] = f(x[rows]), for as far back as the work is row by row and nothing else needs the other rows."""
    if _CUTS.isdisjoint(graph.primitives):
        return None
    chosen: dict[Node, Demand] = {}
    cuts, narrowed = _demands(graph)
    for members in _regions(cuts, narrowed):
        before, after = _costs(members, narrowed, context.model)
        is_work = any(_is_work(node, *part) for node in members for part in narrowed.get(node, ()))
        if is_work and before.seconds - after.seconds > NOTICEABLE and context.model.is_clear_gain(before, after):
            ends = {node: cuts[node] for node in members if node in cuts}
            node, (rows, axis) = next(iter(ends.items()))
            forms = {end: (demand.rows.count, demand.rows.extent, demand.axis) for end, demand in ends.items()}
            if any(_rounds_twice(x, narrowed) for x in members) and differ_and_meet(graph, forms):
                context.decline(node.origin, "rows that meet again would be rounded in two ways")
                continue
            chosen.update(ends)
            share = f"{rows.count} of {rows.extent} rows of axis {axis}"
            context.record(node.origin, before, after, f"{len(members) - len(ends)} operations compute {share}")
    return _Narrowing(graph, context, narrowed).run(chosen) if chosen else None


def _is_work(node: Node, rows: Rows, index: Index) -> bool:
    """XLA narrows what it fuses. Two cuts change places only if the later one keeps less, or they would never rest."""
    if node.primitive in FUSED:
        return False
    is_swap = node.primitive in _CUTS and index.operands[0] is not None and is_static(node.inputs[0].shape)
    return not (is_swap and is_static(node.shape)) or rows.count * node.inputs[0].size < rows.extent * node.size


def _rounds_twice(node: Node, narrowed: Narrowed) -> bool:
    """Whether two parts may hold one entry. A kernel orders its sums by the shapes that it is given."""
    parts = narrowed.get(node, ())
    if len(parts) < 2 or node.primitive in FUSED or node.primitive in _CUTS:
        return False
    is_inexact = any(jnp.issubdtype(aval.dtype, jnp.inexact) for aval in node.avals)
    return is_inexact and not all(a[1] == b[1] and _are_apart(a[0], b[0]) for a, b in combinations(parts, 2))


def _are_apart(a: Rows, b: Rows) -> bool:
    if not (isinstance(a.start, int) and isinstance(b.start, int)):
        return False
    ends = a.start + a.stride * (a.count - 1) + 1, b.start + b.stride * (b.count - 1) + 1
    return ends[0] * b.extent <= b.start * a.extent or ends[1] * a.extent <= a.start * b.extent


def _demands(graph: Graph) -> tuple[dict[Node, Demand], Narrowed]:
    """From the outputs back: the cuts, and the operations of which only some rows are read."""
    whole = set(graph.outputs)
    wanted: dict[Node, dict[Demand, None]] = defaultdict(dict)
    cuts: dict[Node, Demand] = {}
    narrowed: Narrowed = {}
    for node in reversed(graph.nodes):
        if node.primitive is result_p:
            continue
        values = graph.users[node] if node.has_results else [node]
        parts = _parts(node, [(x, demand) for x in values for demand in wanted.get(x, ())])
        if parts and whole.isdisjoint(values):
            narrowed[node] = parts
            for rows, index in parts:
                for operand, axis in zip(node.inputs, index.operands, strict=True):
                    whole.add(operand) if axis is None else wanted[operand].setdefault(Demand(rows, axis))
        elif demand := _demand_of(node):
            cuts[node] = demand
            wanted[node.inputs[0]][demand] = None
            whole.update(node.inputs[1:])
        else:
            whole.update(node.inputs)
    return cuts, narrowed


def _parts(node: Node, demands: list[tuple[Node, Demand]]) -> dict[tuple[Rows, Index], None]:
    """The parts of an operation that meet all the demands on it. Empty if it has to run whole."""
    parts: dict[tuple[Rows, Index], None] = {}
    for value, (rows, axis) in demands:
        index = index_along(value, axis)
        if index is None or index.reduction or extent(node, index) % rows.extent:
            return {}
        if needs_range(node) and not rows.is_range:
            return {}
        parts[rows, index] = None
    share = sum(rows.count / rows.extent for rows, _ in parts)
    return parts if len(parts) <= _MAX_SELECTIONS and share <= _MAX_SHARE else {}


def _demand_of(node: Node) -> Demand | None:
    """The narrowest selection that an operation makes of its first operand."""
    if node.primitive not in _CUTS or not all(is_static(x.shape) for x in (node, *node.inputs)) or not node.size:
        return None
    source = node.inputs[0]
    options = []
    for axis, length in enumerate(source.shape):
        if (rows := _rows_of(node, axis, length)) and rows.count < rows.extent and index_along(source, axis):
            options.append(Demand(rows, axis))
    return min(options, key=lambda demand: demand.rows.count / demand.rows.extent, default=None)


def _rows_of(node: Node, axis: int, length: int) -> Rows | None:
    if node.primitive is lax.slice_p:
        start, count = node.start_indices[axis], node.shape[axis]
        stride = node.strides[axis] if node.strides and count > 1 else 1
        unit = gcd(length, start, count) if stride == 1 else 1  # wide rows pass through more reshapes
        return Rows(length // unit, count // unit, int(start) // unit, stride)
    index = node.inputs[1 + axis if node.primitive is lax.dynamic_slice_p else 1]
    if index.dtype.kind != "i" or index.dtype.itemsize < 4:
        return None
    if node.primitive is lax.dynamic_slice_p:
        return Rows(length, node.shape[axis], index)
    indexed = node.dimension_numbers.start_index_map
    if axis in indexed and node.slice_sizes[axis] == 1:
        return Rows(length, index.size // len(indexed), index, column=indexed.index(axis))
    return None


def _regions(cuts: dict[Node, Demand], narrowed: Narrowed) -> list[list[Node]]:
    """The connected groups of cuts and narrowed operations. Each is taken or left as one."""
    neighbours: dict[Node, list[Node]] = defaultdict(list)
    for node in (*cuts, *narrowed):
        for source in (x.producer for x in node.inputs if x.producer in narrowed):
            neighbours[node].append(source)
            neighbours[source].append(node)
    regions, seen = [], set()
    for cut in cuts:
        if cut in neighbours and cut not in seen:
            seen.add(cut)
            regions.append(members := [cut])
            for node in members:
                members += (fresh := [x for x in dict.fromkeys(neighbours[node]) if x not in seen])
                seen.update(fresh)
    return regions


def _costs(members: list[Node], narrowed: Narrowed, model: CostModel) -> tuple[Cost, Cost]:
    before = after = Cost()
    for node in filter(narrowed.__contains__, members):
        before += (cost := model.of(node))
        for rows, index in narrowed[node]:
            share = rows.count / rows.extent
            after += cost * share + model.kernel(0, 0, cost.kernels * (1 - share))
            for operand, axis in zip(node.inputs, index.operands, strict=True):
                if axis is None and node.primitive not in FUSED:
                    after += model.kernel(0, model.bytes_of(operand) * (1 - share), 0)
                elif axis is not None and operand.producer not in narrowed:
                    after += model.indexing(0 if rows.is_range else rows.count, 0, 2 * share * model.bytes_of(operand))
    return before, after


class _Narrowing:
    """Copies the graph. A part is made at the first cut that needs it, where its position is known."""

    def __init__(self, graph: Graph, context: Context, narrowed: Narrowed) -> None:
        self.editor, self.narrowed = Editor(graph, context), narrowed
        self._made: dict[tuple[Node, Demand], Array] = {}

    def run(self, cuts: dict[Node, Demand]) -> Graph:
        for node in self.editor.graph.nodes:
            if node in cuts:
                with self.editor.tracing(node.origin):
                    self.editor.replace(node, self._recut(node, *cuts[node]))
            else:
                self.editor.copy(node)
        return self.editor.finish()

    def _part(self, rows: Rows) -> Part:
        if isinstance(rows.start, int):
            offsets = 0 if rows.is_range else rows.stride * lax.iota(np.int32, rows.count)
            return Part(rows.extent, rows.count, rows.start + offsets)
        index = self.editor.value(rows.start)
        if rows.is_range:
            return Part(rows.extent, rows.count, jnp.clip(index, 0, rows.extent - rows.count))
        listed = jnp.clip(index[..., rows.column].ravel(), 0, rows.extent - 1)
        return Part(rows.extent, rows.count, listed[0] if rows.count == 1 else listed)

    def _rows(self, root: Node, demand: Demand) -> Array:
        rows, part = demand.rows, self._part(demand.rows)
        pending = [(root, demand)]
        while pending:
            value, (_, axis) = key = pending.pop()
            node = value.producer
            if key in self._made:
                continue
            if node not in self.narrowed:
                self._made[key] = part.take(self.editor.value(value), axis)
                continue
            index: Any = index_along(value, axis)
            sources = [(x, Demand(rows, at)) for x, at in zip(node.inputs, index.operands, strict=True)]
            if missing := [source for source in sources if source[1].axis is not None and source not in self._made]:
                pending += [key, *missing]
                continue
            operands = [self._made[x, at] if at.axis is not None else self.editor.value(x) for x, at in sources]
            with self.editor.tracing(node.origin):
                self._made[key] = on_part(node, index, operands, part)[result_place(value)]
        return self._made[root, demand]

    def _recut(self, node: Node, rows: Rows, axis: int) -> Array:
        """What is left of the cut, once its operand has only the selected rows."""
        source, others = self._rows(node.inputs[0], Demand(rows, axis)), [*map(self.editor.value, node.inputs[1:])]
        if node.primitive is lax.slice_p:
            spans = list(zip(node.start_indices, node.limit_indices, node.strides or (1,) * node.ndim, strict=True))
            spans[axis] = 0, source.shape[axis], 1
            return source[tuple(slice(*span) for span in spans)]
        if node.primitive is lax.dynamic_slice_p:
            others[axis] = jnp.zeros_like(others[axis])
            return source if source.shape == node.shape else bind(node, [source, *others])[0]
        (indices,) = others
        places = lax.iota(indices.dtype, rows.count).reshape(*indices.shape[:-1], 1)
        if node.mode == lax.GatherScatterMode.FILL_OR_DROP:
            places = jnp.where((indices >= 0) & (indices < rows.extent), places, -1)
        indices = jnp.where(np.arange(indices.shape[-1]) == rows.column, places, indices)
        return bind(node, [source, indices], indices_are_sorted=False)[0]
