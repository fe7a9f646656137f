"""Products, sums and selections move across a solve, to the side where it has the fewest right-hand sides.

An inverse is the solve whose right-hand side is the identity.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxshape import compat
from jaxshape.analysis.axes import divisible_indices
from jaxshape.analysis.meeting import meet_unsummed
from jaxshape.analysis.sizes import Shape, is_static, known_at_most
from jaxshape.analysis.solves import SOLVES, Solve, read_solve
from jaxshape.analysis.structure import product_places, varying_axes
from jaxshape.backends.cost import Cost, CostModel
from jaxshape.compat.loops import scan_layout
from jaxshape.ir.graph import Graph, Node
from jaxshape.ir.properties import named
from jaxshape.rewrite.context import Context
from jaxshape.rewrite.editor import Editor
from jaxshape.rewrite.rule import graph_rule
from jaxshape.rewrite.values import checked
from jaxshape.rules.linalg.arrays import is_scaling, spread
from jaxshape.rules.linalg.costs import product_cost, solve_cost

_READERS = named("dot_general dynamic_slice gather reduce_sum slice")
_ADDITIONS = named("add sub")
_SELECTIONS = named("dynamic_slice gather slice")


class _Step(NamedTuple):
    """A conjugation or a scaling of a solution, or the addition of another term."""

    node: Node
    side: int  # which operand the solution is
    places: tuple[int, ...]  # of the solution's axes


@dataclass(frozen=True)
class _Use:
    """A product, a sum or a selection that reads a solution, perhaps after some steps and transpositions."""

    solution: Node
    reader: Node
    side: int  # which operand of the reader it is
    places: tuple[int, ...]  # of the solution's axes in that operand
    steps: tuple[_Step, ...]
    weights: Node | None = None  # of a sum

    @property
    def has_other_terms(self) -> bool:
        return any(step.node.primitive in _ADDITIONS for step in self.steps)


@dataclass(frozen=True)
class _Move:
    """How to get what a use reads from a narrower solve."""

    use: _Use
    kind: str  # "inverse": in place of the product; "after" or "before" the reader; "split": on both sides
    axis: int
    batch_axes: tuple[int, ...]
    shape: Shape  # of the new right-hand side
    is_transposed: bool = False
    is_checked: bool = False  # a product or a scaling changes sides with the solve, so there are new values

    @property
    def free_shape(self) -> Shape:
        return [size for axis, size in enumerate(self.shape) if axis != self.axis and axis not in self.batch_axes]


@graph_rule(
    family="linalg",
    numerics="real",
    fires=(lambda a, b: jnp.linalg.inv(a + 9 * jnp.eye(24)) @ b, "f32[24, 24]", "f32[24]"),
    skips=(lambda a, b: jnp.linalg.inv(a + 9 * jnp.eye(24)) @ b, "f32[24, 24]", "f32[24, 500]"),
)
def solve_for_inverse(graph: Graph, context: Context) -> Graph | None:
    """inv(A) b = solve(A, b), and solve(A, B) c = solve(A, B c), from either side, if nothing else needs the
    inverse and it is not applied so often that it pays."""
    if graph.primitives.isdisjoint(SOLVES):
        return None
    moves: dict[Node, _Move] = {}
    varying = _varying_in_loop(graph, context.enclosing)
    for node in graph.nodes:
        solve = None if node.has_results else read_solve(node)
        if solve and (chosen := _plan(node, solve, graph, context, moves, varying)):
            moves.update({move.use.reader: move for move in chosen})
    if not moves:
        return None
    editor = Editor(graph, context)
    for node in graph.nodes:
        if node in moves:
            with editor.tracing(node.origin):
                result = _emit(moves[node], editor)
                editor.replace(node, checked(result) if moves[node].is_checked else result)
        else:
            editor.copy(node)
    return editor.finish()


def _plan(
    solution: Node, solve: Solve, graph: Graph, context: Context, taken: dict[Node, _Move], varying: set[Node] | None
) -> list[_Move] | None:
    uses, is_needed = _uses(solution, graph)
    moves = [move for use in uses if (move := _move(use, solve))]
    readers = {use.reader for use in uses}
    if not moves or not readers.isdisjoint(taken):
        return None
    model, width = context.model, solve.width
    before = sum((_saved(model, solve, move) for move in moves), solve_cost(model, solve, [width]))
    after = sum((solve_cost(model, solve, move.free_shape) for move in moves), Cost())
    widths = [math.prod(move.free_shape) for move in moves]
    if is_needed or len(moves) != len(readers) or len(uses) != len(readers):
        reason = "the whole solution is needed elsewhere"
    elif varying is not None and solution not in varying and not readers.isdisjoint(varying):
        reason = "it is the same in each trip of the loop, and is computed once"
    elif not all(is_static([x, width]) or known_at_most(x, width) for x in widths):
        reason = "the sizes are unknown, and it may be applied to more vectors than it has columns"
    elif not model.is_clear_gain(before, after):
        reason = f"it is applied to {sum(widths)} vectors, so solving for its own {width} columns is no dearer"
    elif context.options.numerics != "fast" and any(use.has_other_terms for use in uses):
        reason = 'it is a term of a sum that may cancel, as inv(I - a) - I does. numerics="fast" allows that'
    elif context.options.numerics != "fast" and _selections_meet(readers, graph):
        reason = "parts of it meet again, and two solves would round one entry in two ways"
    else:
        moves = [replace(move, is_checked=_has_new_values(move.use, solve)) for move in moves]
        detail, is_checked = f"{sum(widths)} right-hand side(s), not {width}", any(x.is_checked for x in moves)
        context.record(solution.origin, before, after, detail, is_checked)
        return moves
    if solve.is_inverse:
        context.decline(solution.origin, reason)
    return None


def _has_new_values(use: _Use, solve: Solve) -> bool:
    is_scaled = any(step.node.primitive in (lax.mul_p, lax.div_p) for step in use.steps)
    return is_scaled or not (solve.is_inverse or use.reader.primitive in _SELECTIONS)


def _selections_meet(readers: set[Node], graph: Graph) -> bool:
    selections = {reader for reader in readers if reader.primitive in _SELECTIONS}
    return len(selections) > 1 and any(meet_unsummed(graph, [x], selections - {x}) for x in selections)


def _saved(model: CostModel, solve: Solve, move: _Move) -> Cost:
    is_saved = move.kind == "inverse" and not move.use.has_other_terms
    return product_cost(model, solve, move.free_shape) if is_saved else Cost()


def _varying_in_loop(graph: Graph, enclosing: Sequence[Node]) -> set[Node] | None:
    """The nodes of a loop's body that may change from trip to trip. None outside loops."""
    loop = enclosing[-1] if enclosing else None
    if loop is None or loop.primitive not in (lax.scan_p, lax.while_p):
        return None
    is_scan = loop.primitive is lax.scan_p
    changing = len(graph.inputs) - scan_layout(loop.params).num_consts if is_scan else len(loop.avals)
    varying = set(graph.inputs[len(graph.inputs) - changing :])
    for node in graph.nodes:
        if not node.is_pure or not varying.isdisjoint(node.inputs):
            varying.add(node)
    return varying


def _uses(solution: Node, graph: Graph) -> tuple[list[_Use], bool]:
    """The uses of the solution, and whether anything else reads it."""
    uses, is_needed = [], False
    pending: list[tuple[Node, tuple[int, ...], Any]] = [(solution, tuple(range(solution.ndim)), ())]
    while pending:
        node, places, steps = pending.pop()
        is_needed |= graph.uses[node] > len(graph.users[node])
        for user in graph.users[node]:
            side = user.inputs.index(node)
            if user.primitive is lax.transpose_p:
                pending.append((user, tuple(map(user.permutation.index, places)), steps))
            elif is_scaling(user, side) or user.primitive is lax.conj_p or _adds_term(user, side, graph):
                pending.append((user, places, (*steps, _Step(user, side, places))))
            elif user.primitive in _READERS:
                uses.append(_Use(solution, user, side, places, steps))
            elif user.primitive is lax.mul_p and user.shape == node.shape and (total := _sum_of(user, graph)):
                uses.append(_Use(solution, total, 0, places, steps, user.inputs[1 - side]))
            else:
                is_needed = True
    return uses, is_needed


def _adds_term(node: Node, side: int, graph: Graph) -> bool:
    if node.primitive not in _ADDITIONS or graph.uses[node.inputs[side]] > 1:
        return False
    return node.dtype.kind == "f" and all(x.shape == node.shape for x in node.inputs)


def _sum_of(terms: Node, graph: Graph) -> Node | None:
    readers = graph.users[terms] if graph.uses[terms] == 1 else []
    return next((x for x in readers if x.primitive is lax.reduce_sum_p), None)


def _move(use: _Use, solve: Solve) -> _Move | None:
    reader, place = use.reader, use.places.__getitem__
    if use.has_other_terms and reader.primitive is not lax.dot_general_p:
        return None
    axis, batch_axes = place(solve.axis), tuple(map(place, solve.batch_axes))
    # An inverse can be solved for along either of its axes.
    ends = [axis, place(solve.free_axes[0])] if solve.is_inverse else [axis]
    if reader.primitive is lax.dot_general_p:
        return _product_move(use, ends, batch_axes)
    if reader.primitive is lax.gather_p:
        kept_whole = [x for x in divisible_indices(reader) if x.operands[1] is None or x.operands[0] in batch_axes]
        whole: Any = {x.operands[0]: x.results[0] for x in kept_whole if not x.reduction}
        end = next((end for end in ends if whole.keys() >= {end, *batch_axes}), None)
        if end is None or (reader.mode == lax.GatherScatterMode.FILL_OR_DROP and not np.isnan(reader.fill_value)):
            return None
        return _Move(use, "after", whole[end], tuple(whole[x] for x in batch_axes), reader.shape, end != axis)
    read, kept = reader.inputs[0].shape, reader.shape
    if reader.primitive is lax.reduce_sum_p:
        kept = tuple(1 if x in reader.axes else size for x, size in enumerate(read))
        ends = [end for end in ends if use.weights is None or end not in varying_axes(use.weights)]
    if not ends:
        return None
    end = max(ends, key=kept.__getitem__) if is_static(kept) else ends[0]
    shape = tuple(read[x] if x == end or x in batch_axes else size for x, size in enumerate(kept))
    return _Move(use, "split", end, batch_axes, shape, end != axis)


def _product_move(use: _Use, ends: Sequence[int], batch_axes: tuple[int, ...]) -> _Move | None:
    reader, axis = use.reader, ends[0]
    dtype = use.solution.dtype
    if reader.dtype != dtype or not all(_is_promoted(x.dtype, dtype) for x in reader.inputs):
        return None

    inner, batch = reader.dimension_numbers
    own, other = use.side, 1 - use.side
    result = product_places(reader, own)
    summed = next((end for end in ends if end in inner[own]), None)
    if summed is not None:
        if len(ends) == 2 and len(inner[own]) == 1 and set(batch[own]) <= set(batch_axes):
            kept = result[ends[summed == axis]]
            return _Move(use, "inverse", kept, tuple(result[x] for x in batch_axes), reader.shape, summed == axis)
        partners = dict(zip((*inner[own], *batch[own]), (*inner[other], *batch[other]), strict=True))
        if set(batch_axes) <= partners.keys():
            shape = reader.inputs[other].shape
            return _Move(use, "before", partners[summed], tuple(partners[x] for x in batch_axes), shape, summed == axis)
    elif axis not in batch[own] and set(batch_axes) <= result.keys():
        return _Move(use, "after", result[axis], tuple(result[x] for x in batch_axes), reader.shape)
    return None


def _is_promoted(source: Any, target: Any) -> bool:
    """Whether a product in the type `target` converts such an operand to it."""
    return not jnp.issubdtype(source, jnp.inexact) or np.can_cast(source, target)


def _emit(move: _Move, editor: Editor) -> Array:
    use, reader = move.use, move.use.reader
    solve = read_solve(editor.value(use.solution))
    assert solve is not None
    moved = lambda rhs: (solve.T if move.is_transposed else solve).on(rhs, move.axis, move.batch_axes).emit()
    is_conjugated = sum(step.node.primitive is lax.conj_p for step in use.steps) % 2
    # conj(X) b = conj(X conj(b))
    factor = lambda x: (editor.value(x).conj() if is_conjugated else editor.value(x)).astype(reader.dtype)
    operands = list(map(factor if reader.primitive is lax.dot_general_p else editor.value, reader.inputs))
    rhs, other = jnp.moveaxis(solve.rhs, range(len(use.places)), use.places), 1 - use.side
    if move.kind == "inverse":
        places = {**product_places(reader, other), reader.dimension_numbers[0][other][0]: move.axis}
        result = moved(spread(operands[other], places, reader.shape))
    elif move.kind == "split":
        solved, rhs = {move.axis, *move.batch_axes}, rhs * factor(use.weights) if use.weights else rhs
        narrow = _read_along(rhs, set(range(rhs.ndim)) - solved, reader, operands[1:])
        result = _read_along(moved(narrow), solved, reader, operands[1:]).reshape(reader.shape)
    else:
        operands[use.side] = rhs
        if move.kind == "before":
            operands[other] = moved(operands[other])
        result = compat.bind(reader.primitive, operands, reader.params)
        result = moved(result) if move.kind == "after" else result
    for step, side, at in use.steps:
        values = list(map(editor.value, step.inputs))
        if step.primitive in _ADDITIONS:
            operands = list(map(editor.value, reader.inputs))
            operands[use.side] = jnp.moveaxis(values[1 - side], at, use.places)
            values[1 - side] = compat.bind(reader.primitive, operands, reader.params)
        values[side] = result
        result = compat.bind(step.primitive, values, step.params)
    return result


def _read_along(x: Array, axes: set[int], reader: Node, starts: Sequence[Array]) -> Array:
    """What a sum or a slice does along these axes. The others stay whole."""
    for axis in sorted(axes):
        if reader.primitive is lax.reduce_sum_p:
            x = x.sum(axis, keepdims=True) if axis in reader.axes else x
        elif reader.primitive is lax.slice_p:
            stride = reader.strides[axis] if reader.strides else 1
            x = lax.slice_in_dim(x, reader.start_indices[axis], reader.limit_indices[axis], stride, axis)
        else:
            x = lax.dynamic_slice_in_dim(x, starts[axis], reader.shape[axis], axis, allow_negative_indices=False)
    return x
