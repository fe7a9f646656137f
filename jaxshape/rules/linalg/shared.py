"""Does once the work that several solves, or the members of a batch, have in common."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from jaxshape import compat
from jaxshape.analysis.sizes import known_positive
from jaxshape.analysis.solves import SOLVES, Solve, read_solve
from jaxshape.analysis.structure import is_diagonal, varying_axes
from jaxshape.backends.cost import Cost
from jaxshape.ir.graph import Graph, Node
from jaxshape.ir.linalg import diagonal, slogdet_p
from jaxshape.ir.properties import other_axes
from jaxshape.rewrite.context import Context
from jaxshape.rewrite.editor import Editor
from jaxshape.rewrite.rule import graph_rule, rule
from jaxshape.rewrite.values import Operation, Value, checked
from jaxshape.rules.linalg.arrays import spread
from jaxshape.rules.linalg.costs import solve_cost


def _repeating_axes(stacks: Any, rank: int) -> list[int]:
    """Returns those of the first `rank` axes along which all these arrays only repeat themselves."""
    varying, shape = frozenset().union(*map(varying_axes, stacks)), stacks[0].shape
    return [axis for axis in range(rank) if axis not in varying and shape[axis] != 1 and known_positive(shape[axis])]


def _one_copy(x: Array, axes: list[int]) -> Array:
    limits = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    return lax.squeeze(lax.slice(x, [0] * x.ndim, limits), axes)


@rule(
    lax.linalg.lu_p,
    lax.linalg.cholesky_p,
    lax.linalg.eigh_p,
    lax.linalg.qr_p,
    lax.linalg.svd_p,
    slogdet_p,
    family="linalg",
    fires=(lambda a: jnp.linalg.cholesky(jnp.broadcast_to(a + 9 * jnp.eye(4), (6, 4, 4))), "f32[4, 4]"),
    skips=(jnp.linalg.cholesky, "f32[6, 4, 4]"),
)
def factor_once(operation: Value | Operation) -> Any:
    """Factors a matrix once where a batch holds copies of it, and broadcasts the factors."""
    operands, node = operation.inputs, operation.node
    if axes := _repeating_axes(operands, operands[0].ndim - 2):
        factors = compat.bind(node.primitive, [_one_copy(x, axes) for x in operands], node.params)
        copies = [
            lax.broadcast_in_dim(x, aval.shape, other_axes(aval.ndim, axes))
            for x, aval in zip(factors if node.has_results else [factors], node.avals, strict=True)
        ]
        return copies if node.has_results else copies[0]


@rule(
    SOLVES,
    family="linalg",
    fires=(
        lambda a, b: solve_triangular(jnp.broadcast_to(a + 9 * jnp.eye(4), (6, 4, 4)), b),
        "f32[4, 4]",
        "f32[6, 4, 2]",
    ),
    skips=(solve_triangular, "f32[6, 4, 4]", "f32[6, 4, 2]"),
)
def solve_batch_at_once(solution: Value) -> Any:
    """Where a batch holds copies of one matrix, solves once with many right-hand sides."""
    solve = read_solve(solution)
    if axes := _repeating_axes(solve.factors, len(solve.batch_axes)):
        kept = tuple(axis for place, axis in enumerate(solve.batch_axes) if place not in axes)
        return replace(solve, factors=[_one_copy(x, axes) for x in solve.factors], batch_axes=kept).emit()


def _two_inverses(a: Array, d: Array) -> Any:
    a = a + 9 * jnp.eye(len(a))
    return jnp.linalg.inv(a), jnp.linalg.solve(a, jnp.diag(d))


@graph_rule(
    family="linalg",
    numerics="real",
    fires=(_two_inverses, "f32[8, 8]", "f32[8]"),
    skips=(lambda a, b: (jnp.linalg.inv(a), jnp.linalg.solve(a, b)), "f32[8, 8]", "f32[8, 8]"),
)
def invert_once(graph: Graph, context: Context) -> Graph | None:
    """inv(A), inv(A.T) and solve(A, diag(d)), which the gradient of a determinant holds, share one inverse."""
    groups: dict[Any, dict[Node, Solve]] = defaultdict(dict)
    for node in graph.nodes:
        if node.primitive in SOLVES and _has_diagonal_rhs(solve := read_solve(node)):
            groups[(*solve.factors, solve.triangle)][node] = solve
    chosen: set[Node] = set()
    for group in groups.values():
        (_, solve), *others = group.items()
        if others:
            cost = solve_cost(context.model, solve)
            is_scaled = not all(x.is_inverse for x in group.values())
            context.record(others[0][0].origin, sum([cost] * len(group), Cost()), cost, is_checked=is_scaled)
            chosen.update(group)
    if not chosen:
        return None
    return Editor(graph, context).replaced(chosen, lambda _, value: _scaled_inverse(read_solve(value)))


def _has_diagonal_rhs(solve: Solve) -> bool:
    rhs = solve.rhs
    if solve.batch_axes != tuple(range(rhs.ndim - 2)) or len(solve.free_axes) != 1 or rhs.shape[-1] != rhs.shape[-2]:
        return False
    return is_diagonal(rhs)


def _scaled_inverse(solve: Any) -> Any:
    """Computes a solve of a diagonal matrix as inv(A) * d, with the inverse always in the same layout."""
    rhs, rows = solve.rhs, solve.rhs.ndim - 2
    eye = jnp.broadcast_to(jnp.eye(solve.order, dtype=rhs.dtype), rhs.shape)
    inverse = replace(solve, rhs=eye, axis=rows, is_transposed=False).emit()
    scale = spread(diagonal(rhs), dict(enumerate((*solve.batch_axes, *solve.free_axes))), rhs.shape)
    is_flipped = solve.is_transposed == (solve.axis == rows)
    if solve.triangle:  # the zeros of a triangular inverse stay zeros, also beside a NaN
        scale = jnp.tril(scale) if solve.triangle.lower != is_flipped else jnp.triu(scale)
    result = (inverse.mT if is_flipped else inverse) * scale
    return result if solve.is_inverse else checked(result)
