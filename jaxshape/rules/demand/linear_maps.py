"""Moves a thin product to the start of the linear work that made its matrix.

This reaches through what a term cannot hold: masks made of data, convolutions, solves, and values that branch and
join again. `jacfwd(f)(x) @ v` becomes one `jvp`, whatever `f` is, and a polynomial of a matrix Horner's scheme.
"""

import heapq
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxshape.analysis.axes import extent, index_along
from jaxshape.analysis.cached import analysis
from jaxshape.analysis.constants import uniform_value
from jaxshape.analysis.parts import Part, on_part
from jaxshape.analysis.sizes import is_static
from jaxshape.backends.cost import NOTICEABLE
from jaxshape.ir.graph import Check, Graph, Node, ancestors
from jaxshape.ir.indexing import Index
from jaxshape.ir.properties import ELEMENTWISE, VIEWS, named
from jaxshape.rewrite.context import Context
from jaxshape.rewrite.editor import Editor
from jaxshape.rewrite.rule import graph_rule

_PRODUCTS = named("dot_general conv_general_dilated triangular_solve")
_BEYOND_TERMS = named(
    "select_n conv_general_dilated triangular_solve cumsum reduce_window_sum rev stack dynamic_update_slice"
)
# Run backwards, others would multiply zeros by the infinities that they had dropped.
_DROP_NOTHING = named("add sub neg mul div dot_general broadcast_in_dim transpose reshape")

# The operands in which an operation is linear: in all of them together, or in any one alone.
_TOGETHER = {
    **dict.fromkeys(named("add sub concatenate pad stack"), slice(None)),
    **dict.fromkeys(VIEWS | named("neg reduce_sum cumsum reduce_window_sum dynamic_slice gather div"), slice(1)),
    lax.select_n_p: slice(1, None),
    lax.scatter_add_p: slice(0, 3, 2),
    lax.dynamic_update_slice_p: slice(2),
    lax.linalg.triangular_solve_p: slice(1, 2),
}
_ALONE = named("mul dot_general conv_general_dilated")


class _Axes(NamedTuple):
    """The axis along which the work runs row by row, and those along which the weights differ."""

    rows: int
    batch: tuple[int, ...] = ()


class _Contraction(NamedTuple):
    """`node` sums `operand` with the weights of its other operand, or plainly: over the rows, or within each."""

    node: Node
    operand: Node
    axes: _Axes
    side: int | None
    keeps_rows: bool = False

    @property
    def length(self) -> int:
        return self.operand.shape[self.axes.rows]

    @property
    def columns(self) -> int:
        return self.node.size // (self.length if self.keeps_rows else self.operand.size // self.length)


class _Step(NamedTuple):
    axes: _Axes
    index: Index  # type: ignore[assignment]
    linear: Mapping[int, _Axes | None]  # for the operands in which it is linear; None for one that is broadcast


def _jacobian_product(w: Any, x: Any) -> Any:
    return jax.jacfwd(lambda x: jax.nn.relu(x @ w) @ w)(x) @ x


@graph_rule(
    family="contractions",
    numerics="real",
    gain="estimated",
    fires=(_jacobian_product, "f32[128, 128]", "f32[128]"),
    skips=(lambda a, b, v: jnp.tanh(a @ b) @ v, "f32[64, 64]", "f32[64, 64]", "f32[64]"),
)
def sum_before_linear_map(graph: Graph, context: Context) -> Graph | None:
    """sum_i v[i] f(x[i]) = f(sum_i v[i] x[i]), and f(x[i]) . v = x[i] . f'(v), for a linear f with transpose f'."""
    if _PRODUCTS.isdisjoint(graph.primitives):
        return None
    places = {node: place for place, node in enumerate(graph.nodes)}
    is_checked = not context.options.allows("fast")
    sketch, replacements, taken = Editor(Graph((), (), ()), context), {}, set()
    for found in (x for node in reversed(graph.nodes) for x in _contractions(node) if node not in taken):
        region = _region(found, graph, places)
        is_beyond_terms = any(node.primitive in _BEYOND_TERMS or graph.uses[node] > 1 for node in region)
        products = sum(node.primitive in _PRODUCTS for node in region)
        if not is_beyond_terms or products <= found.keeps_rows:
            continue
        with sketch.tracing(found.node.origin):
            evaluate = _backwards if found.keeps_rows else _forwards
            result = sketch.typed(evaluate(found, region, sketch), found.node.aval)
        old, new = [found.node, *region], ancestors([result], lambda node: node in graph.uses)
        before, after = context.model.total(old), context.model.total(new)
        is_gain = context.model.prefers(old, new, ([found.node], [result]), is_checked)
        if is_gain and before.seconds - after.seconds > NOTICEABLE:
            detail = f"{len(region)} operations work on {found.columns} combinations of {found.length} rows"
            context.record(found.node.origin, before, after, detail, is_checked)
            replacements[found.node] = result
            context.reordered.add(found.node.origin.source)
            taken.update(old)
    checks = {node: Check(of_sums=True) for node in replacements if is_checked}
    return Editor(graph, context).spliced(replacements, checks) if replacements else None


def _contractions(node: Node) -> Iterator[_Contraction]:
    if node.primitive is lax.reduce_sum_p and len(node.axes) == 1:
        candidates = [_Contraction(node, node.inputs[0], _Axes(node.axes[0]), None)]
    elif node.primitive is lax.dot_general_p and node.inputs[0] is not node.inputs[1]:
        summed, batch = node.dimension_numbers
        sides = (0, 1) if len(summed[0]) == 1 else ()
        candidates = [_Contraction(node, node.inputs[at], _Axes(summed[at][0], tuple(batch[at])), at) for at in sides]
        if not batch[0]:
            matrices = [(at, x) for at in sides if (x := node.inputs[at]).ndim == 2]
            candidates += [_Contraction(node, x, _Axes(1 - summed[at][0]), at, keeps_rows=True) for at, x in matrices]
    else:
        return
    is_wide = node.dtype.kind in "fc" and node.dtype.itemsize >= 4
    if is_wide and all(x.dtype == node.dtype and is_static(x.shape) and x.size for x in node.inputs):
        yield from (found for found in candidates if 2 * found.columns <= found.length)


def _region(found: _Contraction, graph: Graph, places: Mapping[Node, int]) -> dict[Node, _Step]:
    """The linear operations that nothing else reads, last one first."""
    region: dict[Node, _Step] = {}
    asked = {found.operand: [found.axes]}
    pending = [-places[found.operand]] if found.operand in places else []
    while pending:
        node = graph.nodes[-heapq.heappop(pending)]
        is_private = len(asked[node]) == graph.uses[node] and len(set(asked[node])) == 1
        if found.keeps_rows and node.primitive not in _DROP_NOTHING:
            continue
        if not is_private or (step := _step(node, asked[node][0], found.length)) is None:
            continue
        region[node] = step
        for place, axes in step.linear.items():
            if axes and (operand := node.inputs[place]) in places:
                if operand not in asked:
                    heapq.heappush(pending, -places[operand])
                asked.setdefault(operand, []).append(axes)
    return region


def _step(node: Node, axes: _Axes, length: int) -> _Step | None:
    """None unless the operation is linear in all that changes from row to row."""
    if node.primitive not in _TOGETHER and node.primitive not in _ALONE:
        return None
    indices = [found for axis in (axes.rows, *axes.batch) if (found := index_along(node, axis))]
    if len(indices) <= len(axes.batch) or extent(node, indices[0]) % length:
        return None
    pairs = enumerate(zip(node.inputs, indices[0].operands, strict=True))
    changing = [place for place, (x, axis) in pairs if axis is not None and not _is_copies(x, axis)]
    places = changing[:1] if node.primitive in _ALONE else range(len(node.inputs))[_TOGETHER[node.primitive]]
    if not changing or not set(changing) <= set(places):
        return None
    if node.primitive is lax.gather_p and node.mode == lax.GatherScatterMode.FILL_OR_DROP and node.fill_value != 0:
        return None
    if node.primitive in (lax.add_p, lax.sub_p, lax.scatter_add_p) and not _follows_product(node):
        return None  # there is nothing to gain behind it, and its terms may cancel

    linear: dict[int, _Axes | None] = {}
    for place in places:
        operand, at = node.inputs[place], [x.operands[place] for x in indices]
        sizes = [None if axis is None else operand.shape[axis] for axis in at]
        if operand.dtype == node.dtype and None not in sizes and sizes[1:] == [node.shape[x] for x in axes.batch]:
            linear[place] = _Axes(at[0] or 0, tuple(axis or 0 for axis in at[1:]))
        elif node.primitive in ELEMENTWISE:
            linear[place] = None
        elif not (node.primitive is lax.pad_p and place == 1 and _is_zero(operand)):
            return None
    return _Step(axes, indices[0], linear)


def _is_copies(node: Node, axis: int) -> bool:
    index = index_along(node, axis) if node.primitive is lax.broadcast_in_dim_p else None
    return index is not None and index.operands == (None,)


def _is_zero(node: Node) -> bool:
    return bool(uniform_value(node) == 0)


@analysis
def _follows_product(node: Node) -> bool:
    is_passed_on = node.primitive in _TOGETHER or node.primitive in _ALONE
    return node.primitive in _PRODUCTS or (is_passed_on and any(map(_follows_product, node.inputs)))


def _leaves(region: dict[Node, _Step], sketch: Editor) -> dict[tuple[Node, int], tuple[Any, _Axes]]:
    """What the region is linear in, by the reader and the place among its operands."""
    leaves = {}
    for node, step in region.items():
        for place, axes in step.linear.items():
            if not axes:
                leaves[node, place] = jnp.broadcast_to(sketch.view(node.inputs[place]), node.shape), step.axes
            elif node.inputs[place] not in region:
                leaves[node, place] = sketch.view(node.inputs[place]), axes
    return leaves


def _on_rows(region: dict[Node, _Step], leaves: Mapping[tuple[Node, int], Any], part: Part, sketch: Editor) -> Any:
    """The region's result for other rows than its own."""
    values: dict[Node, Any] = {}
    for node, step in reversed(region.items()):
        operands = []
        for place, (x, axis) in enumerate(zip(node.inputs, step.index.operands, strict=True)):
            if place in step.linear:
                operands.append(leaves[node, place] if (node, place) in leaves else values[x])
            else:
                operands.append(sketch.view(x) if axis is None else part.take(sketch.view(x), axis))
        (values[node],) = on_part(node, step.index, operands, part)
    return values[node]


def _backwards(found: _Contraction, region: dict[Node, _Step], sketch: Editor) -> Any:
    """f(x) v = x f'(v), where f works on each row alike and f' is its transpose."""
    leaves, part = _leaves(region, sketch), Part(found.length, 1, 0)
    first_rows = [part.take(x, axes.rows) for x, axes in leaves.values()]
    _, pull = jax.vjp(lambda *rows: _on_rows(region, dict(zip(leaves, rows, strict=True)), part, sketch), *first_rows)
    weights = _weights(found, found.side or 0, sketch)
    pulled = jax.vmap(lambda column: pull(jnp.expand_dims(column, found.axes.rows)), 1)(weights)
    gathered: dict[tuple[Node, int], list[Any]] = defaultdict(list)  # a matrix that stands twice is multiplied once
    for (x, axes), u in zip(leaves.values(), pulled, strict=True):
        gathered[x.node, axes.rows].append(jnp.moveaxis(u, axes.rows + 1, 1).reshape(found.columns, -1))
    rows = lambda x, axis: jnp.moveaxis(sketch.view(x), axis, 0).reshape(found.length, -1)
    terms = [jnp.matmul(rows(*x), sum(us[1:], us[0]).T, precision=found.node.precision) for x, us in gathered.items()]
    total = sum(terms[1:], terms[0])
    return (total.T if found.side else total).reshape(found.node.shape)


def _forwards(found: _Contraction, region: dict[Node, _Step], sketch: Editor) -> Any:
    """The summed axis stays where it is, with one row for each column of the weights."""
    leaves = {key: _weighted(found, *leaf, sketch) for key, leaf in _leaves(region, sketch).items()}
    result = _on_rows(region, leaves, Part(found.length, found.columns, 0), sketch)
    summed, batch = found.axes
    places = (*range(len(batch)), len(batch) if found.side else -1)
    return jnp.moveaxis(result, (*batch, summed), places).reshape(found.node.shape)


def _weights(found: _Contraction, side: int, sketch: Editor) -> Any:
    """With the axes of the batch, the summed one, and one for the columns."""
    summed, batch = (group[1 - side] for group in found.node.dimension_numbers)
    weights = jnp.moveaxis(sketch.view(found.node.inputs[1 - side]), (*batch, *summed), range(len(batch) + 1))
    return weights.reshape(*weights.shape[: len(batch) + 1], -1)


def _weighted(found: _Contraction, x: Any, axes: _Axes, sketch: Editor) -> Any:
    count, leading = len(axes.batch), range(len(axes.batch) + 1)
    rows = jnp.moveaxis(x, (*axes.batch, axes.rows), leading)
    shape = (*rows.shape[:count], rows.shape[count] // found.length * found.columns, *rows.shape[count + 1 :])
    rows = rows.reshape(*rows.shape[:count], found.length, -1)
    if _is_zero(x.node):
        result = jnp.zeros(shape, x.dtype)
    elif found.side is None:
        result = rows.sum(0)
    else:
        weights = _weights(found, found.side, sketch)
        result = jnp.einsum("...nr,...nk->...rk", weights, rows, precision=found.node.precision)
    return jnp.moveaxis(result.reshape(shape), leading, (*axes.batch, axes.rows))
