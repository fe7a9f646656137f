"""One description of a solve, however JAX spelled it, and the way back to operations."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxshape.analysis.sizes import Shape, Size, known_at_most
from jaxshape.analysis.structure import identity_axes
from jaxshape.compat.sources import is_defined_by_jax
from jaxshape.ir.builder import body_graph
from jaxshape.ir.graph import Graph, Node

SOLVES = (lax.linear_solve_p, lax.linalg.triangular_solve_p)
_NARROW = 16  # right-hand sides


class Triangle(NamedTuple):
    """The part of a matrix that a triangular solve reads, and how."""

    lower: bool
    unit_diagonal: bool = False
    conjugate_a: bool = False


@dataclass(frozen=True, eq=False)
class Solve:
    """The inverse of a matrix, or of its transpose, applied along one axis of `rhs`. The result has the same shape.

    The arrays are a rule's values, or plain nodes where nothing is to be emitted. The factors are a triangular
    matrix; or any matrix, its packed LU factors and their row permutation, and for a symmetric one perhaps also its
    Cholesky factor and whether to use that.
    """

    factors: Sequence[Any]
    triangle: Triangle | None
    is_transposed: bool
    rhs: Any
    axis: int
    batch_axes: tuple[int, ...]  # the axes of `rhs` that go with the leading axes of the factors

    @property
    def order(self) -> Size:
        return self.rhs.shape[self.axis]

    @property
    def batch_shape(self) -> Shape:
        return tuple(self.rhs.shape[axis] for axis in self.batch_axes)

    @property
    def free_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis in range(self.rhs.ndim) if axis != self.axis and axis not in self.batch_axes)

    @property
    def width(self) -> Size:
        """The number of right-hand sides for each matrix."""
        return math.prod(self.rhs.shape[axis] for axis in self.free_axes)

    @property
    def is_inverse(self) -> bool:
        rhs = self.rhs if type(self.rhs) is Node else self.rhs.node
        return len(self.free_axes) == 1 and identity_axes(rhs) == {self.axis, *self.free_axes}

    @property
    def matrix(self) -> Any:
        """The triangular matrix, or the one that was factored if that is in sight."""
        if self.triangle:
            return self.factors[0]
        lu, permutation = (x.producer for x in self.factors[1:3])
        return lu.inputs[0] if lu.primitive is lax.linalg.lu_p and lu is permutation else None

    def on(self, rhs: Any, axis: int, batch_axes: Sequence[int]) -> "Solve":
        return replace(self, rhs=rhs, axis=axis, batch_axes=tuple(batch_axes))

    @property
    def T(self) -> "Solve":
        return replace(self, is_transposed=not self.is_transposed)

    def by(self, solver: Callable[[Array], Array]) -> Array:
        """The result, from a function of right-hand sides in the shape `(*batch, order, width)`."""
        return _by_columns(solver, self.rhs, self.axis, self.batch_axes)

    def emit(self) -> Array:
        """The result, in a form that `read_solve` reads again."""
        if self.triangle is None:
            return _solve(tuple(self.factors), self.rhs, self.axis, self.batch_axes, self.is_transposed)
        return self.by(lambda b: substitute(self.factors[0], b, self.triangle, self.is_transposed))


def read_solve(value: Any) -> Solve | None:
    """The solve that a node or a value is, or is the result of."""
    operation = value.producer
    operands, params = operation.inputs, operation.params
    if operation.primitive is lax.linalg.triangular_solve_p:
        return _read_substitution(operation)
    if operation.primitive is lax.linear_solve_p and (form := _read_lu_solve(params)):
        first = params["const_lengths"].matvec + params["const_lengths"].vecmat
        factors = [operands[0], *operands[first : first + params["const_lengths"].solve]]
        if factors[0].shape == factors[1].shape and factors[0].dtype == operands[-1].dtype:
            return Solve(factors, None, form[0], operands[-1], *form[1:])
    return None


def _read_substitution(solution: Any) -> Solve:
    (matrix, rhs), is_left = solution.inputs, solution.left_side
    triangle = Triangle(*(solution.params[name] for name in Triangle._fields))
    leading = tuple(range(rhs.ndim - 2))
    return Solve([matrix], triangle, solution.transpose_a == is_left, rhs, rhs.ndim - 1 - is_left, leading)


def _read_lu_solve(params: Mapping[str, Any]) -> tuple[bool, int, tuple[int, ...]] | None:
    """The solver says whether it is transposed, and the product that it inverts says along which axes it runs."""
    lengths, jaxprs = params["const_lengths"], params["jaxprs"]
    if lengths.matvec != 1 or len(jaxprs.solve.out_avals) != 1 or len(jaxprs.solve.eqns) != 1:
        return None
    call, axes = jaxprs.solve.eqns[0].params, _product_axes(body_graph(jaxprs.matvec))
    if call.get("name") == "_jaxshape_definite_solve":
        return axes and (False, *axes)
    is_from_jax = call.get("name") == "_lu_solve" and is_defined_by_jax(call["jaxpr"])
    if not (is_from_jax or call.get("name") == "_jaxshape_lu_solve") or lengths.solve != 2:
        return None
    solver = body_graph(jaxprs.solve)
    steps = [node for node in solver.nodes if node.primitive is lax.linalg.triangular_solve_p]
    if not steps or any(x.conjugate_a or x.inputs[0] is not solver.inputs[0] for x in steps):  # none if it is empty
        return None
    return axes and (steps[0].transpose_a, *axes)


def _product_axes(matvec: Graph) -> tuple[int, tuple[int, ...]] | None:
    """The axis of the vector that the matrix acts on, and those that go with its leading axes."""
    products = [node for node in matvec.nodes if node.primitive is lax.dot_general_p]
    if len(products) != 1:
        return None
    (inner, batch), paired = products[0].dimension_numbers, {}
    for side, operand in enumerate(products[0].inputs):
        axes = [*inner[side], *batch[side]]
        while operand.primitive is lax.transpose_p:
            operand, axes = operand.inputs[0], [operand.permutation[axis] for axis in axes]
        paired[operand] = [int(axis) for axis in axes]
    if set(paired) != set(matvec.inputs) or len(inner[0]) != 1:
        return None
    (_, *leading), (axis, *batch_axes) = (paired[x] for x in matvec.inputs)
    if sorted(leading) != list(range(matvec.inputs[0].ndim - 2)):
        return None
    return axis, tuple(batch_axes[leading.index(place)] for place in range(len(leading)))


def substitute(matrix: Array, b: Array, triangle: Any, is_transposed: bool) -> Array:
    return lax.linalg.triangular_solve(matrix, b, left_side=True, transpose_a=is_transposed, **triangle._asdict())


def substitute_transposed(matrix: Array, b: Array, triangle: Triangle, is_transposed: bool) -> Array:
    """The same solution, from the transposed system."""
    return lax.linalg.triangular_solve(matrix, b.mT, transpose_a=not is_transposed, **triangle._asdict()).mT


def permute_rows(b: Array, permutation: Array, is_inverse: bool) -> Array:
    def permute(b: Array, rows: Array) -> Array:
        if is_inverse:
            rows = rows.at[rows].set(lax.iota(rows.dtype, rows.shape[0]), mode="promise_in_bounds")
        return b.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)

    return jnp.vectorize(permute, signature="(n,k),(n)->(n,k)")(b, permutation)


def solve_factored(
    lu: Array,
    permutation: Array,
    b: Array,
    is_transposed: bool,
    permute: Callable[..., Array] = permute_rows,
    substitute: Callable[..., Array] = substitute,
) -> Array:
    """With `A[permutation] = L U`, the solution of `A x = b` or of its transpose."""
    lower, upper = Triangle(lower=True, unit_diagonal=True), Triangle(lower=False)
    if is_transposed:
        return permute(substitute(lu, substitute(lu, b, upper, True), lower, True), permutation, True)
    return substitute(lu, substitute(lu, permute(b, permutation, False), lower, False), upper, False)


def _by_columns(solver: Callable[[Array], Array], rhs: Array, axis: int, batch_axes: tuple[int, ...]) -> Array:
    front = (*batch_axes, axis)
    moved = jnp.moveaxis(rhs, front, range(len(front)))
    columns = moved.reshape(*moved.shape[: len(front)], math.prod(moved.shape[len(front) :]))
    return jnp.moveaxis(solver(columns).reshape(moved.shape), range(len(front)), front)


# `read_solve` knows these two by name. The caches of `jit` make equal solves one node.
@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def _jaxshape_lu_solve(
    lu: Array, permutation: Array, rhs: Array, axis: int, batch_axes: Any, is_transposed: bool
) -> Array:
    return _by_columns(lambda b: solve_factored(lu, permutation, b, is_transposed), rhs, axis, batch_axes)


@functools.partial(jax.jit, static_argnums=(5, 6))
def _jaxshape_definite_solve(
    lu: Array, permutation: Array, root: Array, is_definite: Array, rhs: Array, axis: int, batch_axes: Any
) -> Array:
    def solver(b: Array) -> Array:
        half = functools.partial(substitute_transposed, root, triangle=Triangle(lower=True))
        by_root = lambda: half(half(b, is_transposed=False), is_transposed=True)
        if known_at_most(b.shape[-1], _NARROW):  # XLA copies the root into a branch, which costs more than this
            by_root = functools.partial(jnp.asarray, by_root())
        return lax.cond(is_definite, by_root, lambda: solve_factored(lu, permutation, b, False))

    return _by_columns(solver, rhs, axis, batch_axes)


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _solve(factors: tuple[Array, ...], rhs: Array, axis: int, batch_axes: Any, is_transposed: bool) -> Array:
    matrix, *parts = factors

    def matvec(x: Array) -> Array:
        leading, front = tuple(range(len(batch_axes))), (*batch_axes, axis)
        dimensions = ((matrix.ndim - 1 - is_transposed,), (axis,)), (leading, batch_axes)
        return jnp.moveaxis(lax.dot_general(matrix, x, dimensions), range(len(front)), front)

    def solver(_: Any, b: Array) -> Array:
        if len(parts) == 2:
            return _jaxshape_lu_solve(*parts, b, axis, batch_axes, is_transposed)
        return _jaxshape_definite_solve(*parts, b, axis, batch_axes)

    return lax.custom_linear_solve(matvec, rhs, solver)
