"""Products move across a solve, to the side where it has the fewest right-hand sides.

An inverse is the solve whose right-hand side is the identity.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxshape.analysis.cost import Cost, CostModel
from jaxshape.analysis.sizes import Shape, is_static, known_at_most
from jaxshape.ir import compat
from jaxshape.ir.compat_loops import scan_layout
from jaxshape.ir.graph import Graph, Node
from jaxshape.passes.linalg.arrays import is_scaling, product_places, spread
from jaxshape.passes.linalg.costs import product_cost, solve_cost
from jaxshape.passes.linalg.solves import SOLVES, Solve, read_solve
from jaxshape.rewrite.context import Context
from jaxshape.rewrite.editor import Editor
from jaxshape.rewrite.rule import graph_rule


@dataclass(frozen=True)
class _Use:
    """A product or a slice that reads a solution, perhaps transposed and scaled on the way."""

    solution: Node
    reader: Node
    side: int  # which operand of the reader it is
    places: tuple[int, ...]  # of the solution's axes in that operand
    scalings: tuple[tuple[Node, int], ...]  # each with the operand that the solution is


@dataclass(frozen=True)
class _Move:
    """How to get what a use reads from a narrower solve."""

    use: _Use
    kind: str  # "inverse": in place of the product; "after" or "before" the product; "slice"
    axis: int
    batch_axes: tuple[int, ...]
    shape: Shape  # of the new right-hand side
    is_transposed: bool = False

    @property
    def free_shape(self) -> Shape:
        return [size for axis, size in enumerate(self.shape) if axis != self.axis and axis not in self.batch_axes]


@graph_rule(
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
                editor.replace(node, _emit(moves[node], editor))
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
    else:
        context.record(solution.origin, before, after, f"{sum(widths)} right-hand side(s), not {width}")
        return moves
    if solve.is_inverse:
        context.decline(solution.origin, reason)
    return None


def _saved(model: CostModel, solve: Solve, move: _Move) -> Cost:
    return product_cost(model, solve, move.free_shape) if move.kind == "inverse" else Cost()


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
    """The products and slices that read the solution, and whether anything else does."""
    uses, is_needed = [], False
    pending: list[tuple[Node, tuple[int, ...], Any]] = [(solution, tuple(range(solution.ndim)), ())]
    while pending:
        node, places, scalings = pending.pop()
        is_needed |= graph.uses[node] > len(graph.users[node])
        for user in graph.users[node]:
            side = user.inputs.index(node)
            if user.primitive is lax.transpose_p:
                pending.append((user, tuple(map(user.permutation.index, places)), scalings))
            elif is_scaling(user, side):
                pending.append((user, places, (*scalings, (user, side))))
            elif user.primitive in (lax.dot_general_p, lax.slice_p):
                uses.append(_Use(solution, user, side, places, scalings))
            else:
                is_needed = True
    return uses, is_needed


def _move(use: _Use, solve: Solve) -> _Move | None:
    reader, place = use.reader, use.places.__getitem__
    axis, batch_axes = place(solve.axis), tuple(map(place, solve.batch_axes))
    # An inverse can be solved for along either of its axes.
    ends = [axis, place(solve.free_axes[0])] if solve.is_inverse else [axis]
    if reader.primitive is lax.slice_p:
        whole = reader.inputs[0].shape
        end = max(ends, key=reader.shape.__getitem__) if is_static(reader.shape) else axis
        shape = tuple(whole[x] if x == end or x in batch_axes else size for x, size in enumerate(reader.shape))
        return _Move(use, "slice", end, batch_axes, shape, end != axis)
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
    operands, other = [editor.value(x).astype(reader.dtype) for x in reader.inputs], 1 - use.side
    rhs = jnp.moveaxis(solve.rhs, range(len(use.places)), use.places)
    if move.kind == "inverse":
        places = {**product_places(reader, other), reader.dimension_numbers[0][other][0]: move.axis}
        result = moved(spread(operands[other], places, reader.shape))
    elif move.kind == "slice":
        solved = {move.axis, *move.batch_axes}
        result = _slice_along(moved(_slice_along(rhs, reader, set(range(rhs.ndim)) - solved)), reader, solved)
    else:
        operands[use.side] = rhs
        if move.kind == "before":
            operands[other] = moved(operands[other])
        result = compat.bind(reader.primitive, operands, reader.params)
        result = moved(result) if move.kind == "after" else result
    for scaling, side in use.scalings:
        factors = [result if at == side else editor.value(x) for at, x in enumerate(scaling.inputs)]
        result = compat.bind(scaling.primitive, factors, scaling.params)
    return result


def _slice_along(x: Array, part: Node, axes: set[int]) -> Array:
    """What the slice `part` takes along these axes, and all of the others."""
    ranges = zip(part.start_indices, part.limit_indices, part.strides or [1] * x.ndim, strict=True)
    starts, limits, strides = zip(
        *(taken if axis in axes else (0, x.shape[axis], 1) for axis, taken in enumerate(ranges)), strict=True
    )
    return lax.slice(x, starts, limits, strides)
