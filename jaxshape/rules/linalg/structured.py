"""Structure that is known by construction picks the algorithm."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import block_diag, solve_triangular

from jaxshape.analysis.constants import uniform_value
from jaxshape.analysis.sizes import is_static
from jaxshape.analysis.solves import Solve, read_solve
from jaxshape.analysis.structure import envelope, is_diagonal
from jaxshape.compat.loops import solver_operands
from jaxshape.ir.builder import body_graph
from jaxshape.rewrite.rule import rule
from jaxshape.rewrite.values import Operation, Value, checked
from jaxshape.rules.linalg.arrays import block_diagonal, diagonal, diagonal_matrix, fails_on_nan, not_a_number
from jaxshape.rules.linalg.solve_rule import solve_rule
from jaxshape.rules.linalg.systems import (
    Blocks,
    Dense,
    Diagonal,
    System,
    Tridiagonal,
    best_cut,
    is_transpose,
    system_of,
)

_INVERTED_LATE = (Tridiagonal, Blocks)  # products do not see through their inverses
_DIAGONAL_ROOTS_FROM = 32 * 32  # entries. For fewer, one call of LAPACK is as fast
_SHARED_FROM = 96  # the order from which a factorization costs much more than the test of another
_BLOCK_ROOTS_FROM = 256  # the order from which Cholesky's work outweighs moving the blocks


@solve_rule(
    family="linalg",
    fires=(lambda a, b: jnp.linalg.solve(jnp.tril(a) + 4 * jnp.eye(5), b), "f32[5, 5]", "f32[5]"),
    skips=(lambda a, b: jnp.linalg.solve(a + 4 * jnp.eye(5), b), "f32[5, 5]", "f32[5]"),
)
def solve_by_structure(solve: Solve, _: Any) -> Any:
    """A diagonal, triangular, tridiagonal, block, Kronecker or symmetric matrix needs less than LU."""
    return _by_structure(solve, lambda kind: not (solve.is_inverse and kind in _INVERTED_LATE))


@solve_rule(
    family="linalg",
    fires=(lambda d: jnp.linalg.inv(jnp.diag(d + 9) + jnp.eye(64, k=1) + jnp.eye(64, k=-1)), "f32[64]"),
    skips=(jnp.linalg.inv, "f32[64, 64]"),
)
def invert_by_structure(solve: Solve, _: Any) -> Any:
    """The inverse of a tridiagonal or block matrix first becomes a solve where it can."""
    return _by_structure(solve, lambda kind: kind in _INVERTED_LATE)


@rule(
    lax.linear_solve_p,
    family="linalg",
    numerics="exact",
    gain="none",
    fires=(lambda a, b: jax.scipy.linalg.solve(a @ a.T, b, assume_a="pos"), "f32[5, 9]", "f32[5]"),
    skips=(jnp.linalg.solve, "f32[5, 5]", "f32[5]"),
)
def open_cholesky_solve(operation: Operation) -> Any:
    """A solve by Cholesky factors is its two substitutions, which the other rules read."""
    solver = operation.jaxprs.solve
    steps = [x for x in body_graph(solver).nodes if x.primitive is lax.linalg.triangular_solve_p]
    if len(steps) == 2 and steps[0].lower == steps[1].lower and not read_solve(operation):
        return operation.inline(solver, solver_operands(operation.params, operation.inputs))


def _by_structure(solve: Solve, is_due: Callable[[type], bool]) -> Any:
    if not solve.triangle and solve.matrix is not None:
        system = system_of(solve.matrix, solve.width)
        if type(system) is not Dense and is_due(type(system)):
            return solve.by(lambda b: system.solve(b, solve.is_transposed))


@rule(
    lax.select_n_p,
    family="linalg",
    fires=(lambda d: jnp.linalg.slogdet(jnp.diag(d**2 + 1)), "f32[5]"),
    skips=(jnp.linalg.slogdet, "f32[5, 5]"),
)
def determinant_by_structure(select: Value) -> Any:
    """The determinant of a structured matrix comes from its diagonal, its blocks or its factors."""
    matrix = _matrix_of_slogdet(select)
    if matrix is not None and type(system := system_of(matrix)) not in (Dense, Tridiagonal):
        return _part_of_slogdet(select, system)


@rule(
    lax.linear_solve_p,
    lax.select_n_p,
    family="linalg",
    fires=(
        lambda a, b: jnp.linalg.solve(m := a + 32 * jnp.eye(96), jnp.linalg.solve(m.T, b)),
        "f32[96, 96]",
        "f32[96]",
    ),
    skips=(lambda a, b: jnp.linalg.solve(a.T, b), "f32[96, 96]", "f32[96]"),
)
def share_factors_with_transpose(reader: Any) -> Any:
    """A solve or a determinant of `a.T` reads the LU factors of `a`, if their pivots suit it."""
    solve = read_solve(reader)
    matrix: Any = _matrix_of_slogdet(reader) if reader.primitive is lax.select_n_p else solve and solve.matrix
    if matrix is None or not is_transpose(matrix) or not is_static(matrix.shape) or matrix.shape[-1] < _SHARED_FROM:
        return None
    if not any(user.primitive is lax.linalg.lu_p for user in matrix.inputs[0].users):
        return None
    system = Dense(matrix.inputs[0])
    value = (
        [solve.by(lambda b: system.solve(b, not solve.is_transposed))] if solve else _part_of_slogdet(reader, system)
    )
    return checked(value, of_range=False, provided=_has_sound_pivots(matrix.inputs[0]))


def _has_sound_pivots(matrix: Value) -> Any:
    """Whether no row grew more in elimination than those of a random matrix do. Rows of very different sizes force
    poor pivots, which the transpose would not get."""
    lu, _, permutation = lax.linalg.lu(matrix)
    before = jnp.take_along_axis(jnp.abs(matrix).max(-1), permutation, -1)
    return jnp.all(jnp.abs(jnp.triu(lu)).max(-1) / (2 * math.sqrt(matrix.shape[-1])) <= before)


def _part_of_slogdet(select: Value, system: System) -> Any:
    sign, log = system.determinant().signed_log()
    return (sign if uniform_value(select.inputs[2]) == 0 else log).astype(select.dtype)


def _matrix_of_slogdet(select: Value) -> Any:
    """Both results of JAX's `slogdet` end in a choice between their value and that of a singular matrix."""
    call = select.origin.caller
    if not call or not call.in_library or call.calls[-2:] != ("slogdet", "custom_jvp_call"):
        return None
    source: Any = select
    for step in (lax.reduce_or_p, lax.eq_p, lax.gather_p, lax.linalg.lu_p):
        source = source.inputs[0].producer
        if source.primitive is not step:
            return None
    matrix = source.inputs[0]
    return matrix if matrix.shape[:-2] == select.shape and uniform_value(select.inputs[2]) is not None else None


@solve_rule(
    family="linalg",
    fires=(lambda d, b: solve_triangular(jnp.diag(d**2 + 1), b), "f32[5]", "f32[5]"),
    skips=(lambda a, b: solve_triangular(jnp.triu(a), b), "f32[5, 5]", "f32[5]"),
)
def divide_by_diagonal(solve: Solve, _: Any) -> Any:
    """A triangular solve with a diagonal matrix is a division."""
    if solve.triangle and is_diagonal(solve.matrix):
        if solve.triangle.unit_diagonal:
            return solve.rhs
        system = Diagonal(solve.matrix.conj() if solve.triangle.conjugate_a else solve.matrix, lower=True)
        return solve.by(lambda b: system.solve(b, solve.is_transposed))


@rule(
    lax.linalg.cholesky_p,
    family="linalg",
    fires=(lambda d: jnp.linalg.cholesky(jnp.diag(d**2 + 1)), "f32[32]"),
    skips=(lambda a: jnp.linalg.cholesky(a @ a.T), "f32[32, 48]"),
)
def cholesky_of_diagonal(root: Value) -> Any:
    """cholesky(diag(d)) = diag(sqrt(d)). If any entry is not positive, all is NaN."""
    (matrix,) = root.inputs
    if is_diagonal(matrix) and root.context.model.count(root.shape) >= _DIAGONAL_ROOTS_FROM:
        entries = diagonal(matrix).real
        if fails_on_nan(root.context.model.platform):
            fails = ~(entries > 0)
        else:
            fails = (entries <= 0) & (jnp.cumsum(jnp.isnan(entries), -1) == 0)  # a NaN hides what follows it
        has_failed = jnp.any(fails, -1)[..., None, None]
        return jnp.where(has_failed, not_a_number(root.dtype), diagonal_matrix(jnp.sqrt(entries).astype(root.dtype)))


@rule(
    lax.linalg.cholesky_p,
    family="linalg",
    fires=(lambda a: jnp.linalg.cholesky(block_diag(a / 8 + 9 * jnp.eye(128), jnp.eye(128))), "f32[128, 128]"),
    skips=(lambda a: jnp.linalg.cholesky(block_diag(a + 9 * jnp.eye(8), jnp.eye(8))), "f32[8, 8]"),
)
def cholesky_of_blocks(root: Value) -> Any:
    """Each block of a block diagonal matrix is factored alone. If any of them fails, all is NaN."""
    (matrix,), zeros = root.inputs, envelope(root.inputs[0])
    cut = zeros and root.shape[-1] >= _BLOCK_ROOTS_FROM and best_cut(zeros | zeros.T)
    if cut:
        blocks = matrix[..., :cut, :cut], matrix[..., cut:, cut:]
        first, second = map(lax.linalg.cholesky_p.bind, blocks)
        if fails_on_nan(root.context.model.platform):
            has_failed = jnp.isnan(first[..., :1, :1]) | jnp.isnan(second[..., :1, :1])
        else:  # a NaN that was given spoils only what follows it
            fails = lambda block, root: jnp.isnan(root[..., :1, :1]) & ~jnp.isnan(block[..., :1, :1])
            has_failed = fails(blocks[0], first) | (fails(blocks[1], second) & ~jnp.isnan(first[..., -1:, -1:]))
        return jnp.where(has_failed, not_a_number(root.dtype), block_diagonal(first, second))
