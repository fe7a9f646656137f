"""Moves a solve past the linear operations around it, to the place where it has the fewest right-hand sides.

An inverse is the solve whose right-hand side is the identity.
"""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxshape import compat
from jaxshape.analysis.meeting import meet_unsummed
from jaxshape.analysis.sizes import is_static, known_at_most
from jaxshape.analysis.solves import SOLVES, Solve, commuting_axes, read_solve
from jaxshape.analysis.structure import envelope
from jaxshape.backends.cost import Cost, CostModel
from jaxshape.compat.loops import scan_layout
from jaxshape.ir.graph import Graph, Node
from jaxshape.ir.indexing import indexing
from jaxshape.ir.properties import VIEWS, named
from jaxshape.rewrite.context import Context
from jaxshape.rewrite.editor import Editor
from jaxshape.rewrite.rule import graph_rule, rule
from jaxshape.rewrite.values import Value, checked
from jaxshape.rules.linalg.arrays import scaled_side, spread
from jaxshape.rules.linalg.costs import is_small, product_cost, solve_cost

_EXACT = VIEWS | named("conj dynamic_slice gather neg")  # they round nothing
_SUMS = named("add sub")
_SEPARABLE = named("dynamic_slice reduce_sum slice")  # they can be applied to one axis at a time
_MAX_STEPS = 8  # operations that one solve passes


class _Step(NamedTuple):
    """An operation that a solve moves past."""

    node: Node
    side: int  # which operand the solution is
    identity_axis: int | None = None  # of a product with an inverse: the axis of the result that the inverse gives

    @property
    def is_scaling(self) -> bool:
        """Whether it multiplies the solution by a real scalar. A sum does so by 1 or -1, and adds another term."""
        return (scaled_side(self.node) == self.side or self.node.primitive in _SUMS) and self.node.dtype.kind == "f"


class _Move(NamedTuple):
    """A new place for a solve, which is after its last step unless that step mixes the solved axis."""

    solve: Solve
    steps: tuple[_Step, ...]
    place: Literal["result", "other factor", "between axes"] = "result"

    @property
    def is_exact(self) -> bool:
        return all(step.node.primitive in _EXACT or step.identity_axis is not None for step in self.steps)


@graph_rule(
    family="linalg",
    numerics="real",
    fires=(lambda a, b: jnp.linalg.inv(a + 9 * jnp.eye(24)) @ b, "f32[24, 24]", "f32[24]"),
    skips=(lambda a, b: jnp.linalg.inv(a + 9 * jnp.eye(24)) @ b, "f32[24, 24]", "f32[24, 500]"),
)
def solve_for_inverse(graph: Graph, context: Context) -> Graph | None:
    """inv(A) b = solve(A, b), and solve(A, B) c = solve(A, B c), from either side. An inverse stays if something else
    reads it, or if it is applied to so many vectors that it pays."""
    chosen: dict[Node, tuple[Node, _Move]] = {}
    taken: set[Node] = set()
    for node in graph.nodes if graph.primitives.intersection(SOLVES) else ():
        if node.primitive in SOLVES and node not in taken:
            for move in _plan(node, graph, context, taken):
                chosen[move.steps[-1].node] = node, move
                taken.update(step.node for step in move.steps)
    if not chosen:
        return None
    editor = Editor(graph, context)
    return editor.replaced(chosen, lambda node, _: _emit(*chosen[node], editor))


def _plan(solution: Node, graph: Graph, context: Context, taken: set[Node]) -> Sequence[_Move]:
    """Returns the moves that replace one solution, if they gain. `taken` has the nodes that other solves pass."""
    solve, model = read_solve(solution), context.model
    ways = [solve, solve.T.on(solve.rhs, [*solve.free_axes, *solve.batch_axes])] if solve.is_inverse else [solve]
    moves = _moves_past_users(solution, ways, (), graph, context) or []
    sides = {(step.node, step.side) for move in moves for step in move.steps}
    passed, widths = {node for node, _ in sides}, [move.solve.width for move in moves]
    selections = {move.steps[-1].node for move in moves if all(x.node.primitive in _EXACT for x in move.steps)}
    before, after = solve_cost(model, solve), _cost(moves, model)
    if not passed.isdisjoint(taken):
        return []
    if not moves or len(passed) < len(sides):
        reason = "the whole solution is needed elsewhere"
    elif (varying := _varying_in_loop(graph, context.enclosing)) and solution not in varying and passed & varying:
        reason = "it is the same in each trip of the loop, and is computed once"
    elif not all(is_static([x, solve.width]) or known_at_most(x, solve.width) for x in widths):
        reason = "the sizes are unknown, and it may be applied to more vectors than it has columns"
    elif not model.is_clear_gain(before := before + _saved(moves, model), after):
        reason = f"it is applied to {sum(widths)} vectors, so solving for its own {solve.width} columns is no dearer"
    elif context.options.numerics != "fast" and any(meet_unsummed(graph, [x], selections - {x}) for x in selections):
        reason = "parts of it meet again, and two solves would round one entry in two ways"
    else:
        detail = f"{sum(widths)} right-hand side(s), not {solve.width}"
        context.record(solution.origin, before, after, detail, _is_checked(moves, context))
        return moves
    if solve.is_inverse and (moves or _is_multiplied(solution, graph)):
        context.decline(solution.origin, reason)
    return []


def _is_multiplied(node: Node, graph: Graph) -> bool:
    is_transposed = lambda x: x.primitive is lax.transpose_p and _is_multiplied(x, graph)
    return any(user.primitive is lax.dot_general_p or is_transposed(user) for user in graph.users[node])


def _cost(moves: Sequence[_Move], model: CostModel) -> Cost:
    return sum((solve_cost(model, move.solve) for move in moves), Cost())


def _saved(moves: Sequence[_Move], model: CostModel) -> Cost:
    """Returns the cost of the products with an inverse that these moves make needless."""
    alone = [move for move in moves if not any(step.node.primitive in _SUMS for step in move.steps)]
    products = {step.node: move.solve for move in alone for step in move.steps if step.identity_axis is not None}
    return sum((product_cost(model, solve) for solve in products.values()), Cost())


def _moves_past_users(
    node: Node, ways: Sequence[Solve], steps: tuple[_Step, ...], graph: Graph, context: Context
) -> list[_Move] | None:
    """Returns the cheapest moves past all users of a value, or None if the value itself is needed.

    The value is what `steps` made of a solution. An inverse has two `ways` to be solved for, one along each axis.
    """
    if graph.uses[node] > len(graph.users[node]) or len(steps) == _MAX_STEPS:
        return None
    moves: list[_Move] = []
    for user in graph.users[node]:
        options = list(_moves_past(ways, (*steps, _Step(user, user.inputs.index(node))), graph, context))
        if not options or user.inputs.count(node) > 1:
            return None
        moves += min(options, key=lambda x: (_cost(x, context.model) - _saved(x, context.model)).seconds)
    return moves


def _moves_past(ways: Sequence[Solve], steps: tuple[_Step, ...], graph: Graph, context: Context) -> Iterator[Any]:
    """Yields each list of moves that takes a solve past the last of these steps."""
    *earlier, (user, side, _) = steps
    table, operand, is_product = indexing(user), user.inputs[side], user.primitive is lax.dot_general_p
    is_promoted = lambda x: x.dtype.kind in "biu" or np.can_cast(x.dtype, user.dtype)
    if is_product and not (user.dtype == operand.dtype and all(map(is_promoted, user.inputs))):
        return
    # The terms of a sum may cancel, as in inv(I - a) - I. So only "fast" multiplies them one by one.
    is_sum = user.primitive in _SUMS and context.options.allows("fast") and steps[-1].is_scaling
    keeps_axes = user.primitive is lax.conj_p or (is_sum and user.inputs[0].shape == user.inputs[1].shape)
    found = [(solve, solve.axes if keeps_axes else commuting_axes(user, side, solve.axes)) for solve in ways]
    if passed := [solve.on(user, axes) for solve, axes in found if axes]:
        is_inverse = len(ways) == 2 and all(x.node.primitive is lax.transpose_p or x.is_scaling for x in earlier)
        if is_product and is_inverse and table.reduced(side) in ([solve.axis] for solve in ways):
            steps = (*earlier, _Step(user, side, passed[0].axis))
        if is_product or user.size != operand.size:
            yield [_Move(passed[0], steps)]
        if further := _moves_past_users(user, passed, steps, graph, context):
            yield further
    elif is_product:  # c solve(A, B) = solve(A.T, c) B
        partners: Any = {index.operands[side]: index.operands[1 - side] for index in table.indices}
        for solve in ways:
            if solve.axis in table.reduced(side) and None not in (axes := [partners[x] for x in solve.axes]):
                yield [_Move(solve.T.on(user.inputs[1 - side], axes), steps, "other factor")]
    elif user.primitive in _SEPARABLE:
        kept = [1 if axis in table.reduced() else size for axis, size in enumerate(operand.shape)]
        for solve in ways:
            sizes = enumerate(kept if table.reduced() else user.shape)
            shape = [operand.shape[axis] if axis in solve.axes else size for axis, size in sizes]
            yield [_Move(solve.on(jax.ShapeDtypeStruct(shape, user.dtype), solve.axes), steps, "between axes")]


def _varying_in_loop(graph: Graph, enclosing: Sequence[Node]) -> set[Node] | None:
    """Returns the nodes of a loop's body that may change from trip to trip, or None outside loops."""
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


def _is_checked(moves: Sequence[_Move], context: Context) -> bool:
    """Whether the new solves are tested. Their steps can overflow where those of the solve as written do not.

    The fallback of a large tridiagonal matrix would reserve its dense form, which is worth it only if a step rounds.
    """
    zeros = (matrix := moves[0].solve.matrix) and envelope(matrix)
    is_compact = zeros and zeros.bandwidths == (1, 1) and not is_small(matrix.shape, context.model)
    return not (is_compact and all(move.is_exact for move in moves))


def _emit(solution: Node, move: _Move, editor: Editor) -> Any:
    """Applies the steps to the right-hand side in place of the solution, and solves at the new place.

    Scalars are applied last, so that an identity matrix reaches its product unchanged.
    """
    is_conjugated = sum(step.node.primitive is lax.conj_p for step in move.steps) % 2
    flip = jnp.conj if is_conjugated else jnp.asarray  # conj(inv(A)) b = conj(inv(A) conj(b))
    solve = replace(move.solve, factors=list(map(editor.value, move.solve.factors)))
    solved = lambda rhs: flip(solve.on(flip(rhs.astype(solution.dtype)), solve.axes).emit())
    applied = lambda steps, x: functools.reduce(functools.partial(_apply, editor), steps, x)
    *steps, last = (step for step in move.steps if not step.is_scaling)
    rhs, others = applied(steps, editor.value(solution.inputs[-1])), list(map(editor.value, last.node.inputs))
    if move.place == "result":
        result = solved(_apply(editor, rhs, last))
    elif move.place == "other factor":
        operands = [rhs, solved(others[1])] if last.side == 0 else [solved(others[0]), rhs]
        result = compat.bind(last.node.primitive, operands, last.node.params)
    else:
        narrow = _read_along(rhs, solve.free_axes, last.node, others[1:])
        result = _read_along(solved(narrow), solve.axes, last.node, others[1:]).reshape(last.node.shape)
    result = applied([step for step in move.steps if step.is_scaling], result)
    for at, (node, side, _) in enumerate(move.steps):
        if node.primitive in _SUMS:
            later = [_Step(node, 1 - side), *(_Step(x.node, x.side) for x in move.steps[at + 1 :])]
            result += applied(later, editor.value(node.inputs[1 - side]))
    return (
        checked(result, of_range=not move.is_exact, finite_power=1) if _is_checked([move], editor.context) else result
    )


def _apply(editor: Editor, x: Array, step: _Step) -> Array:
    """Does one step with `x` in the place of the solution. Of a sum, only that term is taken."""
    node, side, identity_axis = step
    operands = _with_operand(map(editor.value, node.inputs), side, x)
    if node.primitive in _SUMS:
        return -x if node.primitive is lax.sub_p and side else x
    if identity_axis is None:
        return compat.bind(node.primitive, operands, node.params)
    places = {**indexing(node).places(1 - side), indexing(node).reduced(1 - side)[0]: identity_axis}
    return spread(operands[1 - side].astype(node.dtype), places, node.shape)


def _read_along(x: Array, axes: Iterable[int], reader: Node, starts: Sequence[Array]) -> Array:
    """Does what a sum or a slice does along these axes, and leaves the others whole."""
    for axis in axes:
        if reader.primitive is lax.reduce_sum_p:
            x = x.sum(axis, keepdims=True) if axis in reader.axes else x
        elif reader.primitive is lax.slice_p:
            stride = reader.strides[axis] if reader.strides else 1
            x = lax.slice_in_dim(x, reader.start_indices[axis], reader.limit_indices[axis], stride, axis)
        else:
            x = lax.dynamic_slice_in_dim(x, starts[axis], reader.shape[axis], axis, allow_negative_indices=False)
    return x


def _with_operand(operands: Iterable[Any], side: int, value: Any) -> list[Any]:
    return [value if at == side else x for at, x in enumerate(operands)]


@rule(
    SOLVES,
    family="linalg",
    fires=(lambda a, u, v: jnp.linalg.solve(a + 9 * jnp.eye(24), jnp.outer(u, v)), "f32[24, 24]", "f32[24]", "f32[64]"),
    skips=(lambda a, u, v: jnp.linalg.solve(a, u @ v), "f32[24, 24]", "f32[24, 64]", "f32[64, 8]"),
)
def solve_for_thin_factor(solution: Value) -> Any:
    """solve(A, U V) = solve(A, U) V, where U is narrower than the product. Gradients hold such outer products."""
    solve, model = read_solve(solution), solution.context.model
    steps: list[tuple[Value, int]] = []
    thin, best = solve, None
    while len(steps) < _MAX_STEPS and (found := next(_earlier_solves(thin), None)):
        steps.append((thin.rhs, found[0]))
        thin = found[1]
        if known_at_most(thin.width, solve.width) and model.count([thin.width]) < model.count([(best or solve).width]):
            best, passed = thin, steps[::-1]
    if best is None:
        return None
    repeated = [x.node for x, _ in passed] if any(x.uses > 1 for x, _ in passed) else []
    if model.is_clear_gain(solve_cost(model, solve), solve_cost(model, best) + model.total(repeated, repeated[-1:])):
        result: Array = best.emit()
        for step, side in passed:
            result = compat.bind(step.primitive, _with_operand(step.inputs, side, result), step.params)
        return result if all(x.primitive in _EXACT for x, _ in passed) else checked(result, of_sums=True)


def _earlier_solves(solve: Solve) -> Iterator[tuple[int, Solve]]:
    """Yields the solve on each operand of the right-hand side that it can move to, with the place of that operand."""
    for side, operand in enumerate(solve.rhs.inputs if indexing(solve.rhs).linear else ()):
        sources = {to: axis for axis, to in indexing(solve.rhs).places(side).items()}
        axes = [sources[axis] for axis in solve.axes if axis in sources]
        if len(axes) == len(solve.axes) and commuting_axes(solve.rhs.node, side, axes):
            yield side, solve.on(operand, axes)
