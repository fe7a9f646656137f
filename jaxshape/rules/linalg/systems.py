"""How to solve with a matrix and take its determinant, by the structure that it is known to have."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxshape.analysis.sizes import is_static, known_at_most
from jaxshape.analysis.solves import Solve
from jaxshape.analysis.structure import (
    Envelope,
    envelope,
    identity_axes,
    is_diagonal,
    kronecker_factors,
    matrix_factors,
    varying_axes,
)
from jaxshape.analysis.views import is_matrix_transpose
from jaxshape.ir.linalg import Triangle, diagonal, negate_exchanged, permute_rows, signs, solve_factored, substitute
from jaxshape.rewrite.values import Value
from jaxshape.rules.linalg.arrays import block_diagonal, diagonal_matrix, is_small, scaled_side, spread
from jaxshape.rules.linalg.scales import evenly_scaled, exponent, extremes, shifted

# The orders from which each algorithm beats one LU factorization.
_KRONECKER_FROM = 48
_TRIDIAGONAL_FROM = 64
_BLOCKS_FROM = 96
_SPREAD = 16  # of the pivots, beyond which a matrix counts as ill conditioned
_MAX_DEPTH = 6  # of structures inside each other


class Determinant(NamedTuple):
    """A determinant as `prod(pivots) * exp(log)`.

    The pivots are those of the whole matrix, because the logarithms of its factors' determinants could cancel.
    """

    pivots: Array
    log: Any = 0

    def signed_log(self) -> tuple[Array, Array]:
        """Returns the sign and the logarithm, as `slogdet` does."""
        log = jnp.log(jnp.abs(self.pivots)).sum(-1) + self.log
        return jnp.where(log == -jnp.inf, 0, signs(self.pivots).prod(-1)), log


class System(Protocol):
    """A square matrix, or a stack of them, with the algorithm that suits its structure."""

    def solve(self, b: Any, is_transposed: bool) -> Array:
        """Solves with the matrix or its transpose, for right-hand sides in the shape `(*batch, order, width)`."""

    def determinant(self) -> Determinant: ...


@dataclass(frozen=True, eq=False)
class Dense:
    matrix: Array

    def solve(self, b: Any, is_transposed: bool) -> Array:
        (lu, _, permutation), leading = lax.linalg.lu(self.matrix), tuple(range(b.ndim - 2))
        return Solve([lu, permutation], b, b.ndim - 2, leading, is_transposed).emit()

    def determinant(self) -> Determinant:
        return Determinant(_pivots(*lax.linalg.lu(self.matrix)[:2]))


class KroneckerFactor(Dense):
    """A dense Kronecker factor. Its determinant is raised to a power, which multiplies the error of its logarithm.

    So that error is estimated and added, in a branch that runs only if the factor is ill conditioned.
    """

    def determinant(self) -> Determinant:
        lu, exchanges, permutation = lax.linalg.lu(self.matrix)
        smallest, largest = extremes(pivots := _pivots(lu, exchanges), pivots)
        is_sound = jnp.all(smallest >= largest / _SPREAD)
        unchanged = lambda lu, *_: jnp.zeros_like(lu, shape=lu.shape[:-2])
        return Determinant(pivots, lax.cond(is_sound, unchanged, _error_of_log, lu, permutation, self.matrix))


class Tridiagonal(Dense):
    """A matrix with three diagonals, for LAPACK's tridiagonal solver. That pivots as LU does."""

    def solve(self, b: Any, is_transposed: bool) -> Array:
        rows, sign = jnp.arange(self.matrix.shape[-1]), -1 if is_transposed else 1
        below, middle, above = (diagonal(self.matrix, sign * at, along_rows=not is_transposed) for at in (-1, 0, 1))
        bands = [jnp.where(rows > 0, below, 0), middle, jnp.where(rows < len(rows) - 1, above, 0)]
        if is_transposed:  # scale the rows: they are columns to the LU as written, whose pivots ignore their sizes
            by = -exponent(functools.reduce(jnp.maximum, map(jnp.abs, bands)))
            bands, b = [shifted(x, by) for x in bands], shifted(b, by[..., None])
        return lax.linalg.tridiagonal_solve(bands[0], bands[1], bands[2], b)


@dataclass(frozen=True, eq=False)
class Triangular:
    matrix: Array
    lower: bool
    is_flipped: bool = False  # the system is the transpose of `matrix`

    def solve(self, b: Any, is_transposed: bool) -> Array:
        return substitute(self.matrix, b, Triangle(self.lower), is_transposed != self.is_flipped)

    def determinant(self) -> Determinant:
        return Determinant(diagonal(self.matrix))


class Diagonal(Triangular):
    def solve(self, b: Any, is_transposed: bool) -> Array:
        if b.shape[-2] == b.shape[-1] and is_diagonal(b.node):
            return diagonal_matrix((1 if _is_identity(b) else diagonal(b)) / diagonal(self.matrix))
        return b / diagonal(self.matrix)[..., None]


@dataclass(frozen=True, eq=False)
class MatrixProduct:
    """A product of two triangular matrices."""

    left: System
    right: System

    def solve(self, b: Any, is_transposed: bool) -> Array:
        first, second = (self.right, self.left) if is_transposed else (self.left, self.right)
        return second.solve(first.solve(b, is_transposed), is_transposed)

    def determinant(self) -> Determinant:
        return Determinant(self.left.determinant().pivots * self.right.determinant().pivots)


@dataclass(frozen=True, eq=False)
class Blocks:
    """Two blocks on the diagonal. At most one of the corners beside them is not zero."""

    first: System
    second: System
    cut: int
    above: Array | None
    below: Array | None

    def solve(self, b: Any, is_transposed: bool) -> Array:
        if _is_identity(b) and self.above is self.below is None:
            first = _inverse(self.first, b, self.cut, is_transposed)
            return block_diagonal(first, _inverse(self.second, b, b.shape[-1] - self.cut, is_transposed))
        top, bottom = b[..., : self.cut, :], b[..., self.cut :, :]
        above, below = (self.below, self.above) if is_transposed else (self.above, self.below)
        times = lambda corner, x: jnp.matmul(corner.mT if is_transposed else corner, x, precision="highest")
        if above is None:
            top = self.first.solve(top, is_transposed)
            bottom = self.second.solve(bottom if below is None else bottom - times(below, top), is_transposed)
        else:
            bottom = self.second.solve(bottom, is_transposed)
            top = self.first.solve(top - times(above, bottom), is_transposed)
        return jnp.concatenate([top, bottom], -2)

    def determinant(self) -> Determinant:
        first, second = self.first.determinant(), self.second.determinant()
        return Determinant(jnp.concatenate([first.pivots, second.pivots], -1), first.log + second.log)


@dataclass(frozen=True, eq=False)
class Kronecker:
    """inv(A ⊗ B) = inv(A) ⊗ inv(B), and det(A ⊗ B) = det(A)^n det(B)^m for orders m and n."""

    outer: System
    inner: System
    orders: tuple[int, int]

    def solve(self, b: Any, is_transposed: bool) -> Array:
        (*batch, _, width), (m, n) = b.shape, self.orders
        if (scale := _identity_scale(b)) is not None or _is_identity(b):
            outer = _inverse(self.outer, b, m, is_transposed, scale)
            inner = _inverse(self.inner, b, n, is_transposed)
            return (outer[..., :, None, :, None] * inner[..., None, :, None, :]).reshape(b.shape)
        x = self.outer.solve(b.reshape(*batch, m, n * width), is_transposed)
        x = x.reshape(*batch, m, n, width).swapaxes(-2, -3).reshape(*batch, n, m * width)
        return self.inner.solve(x, is_transposed).reshape(*batch, n, m, width).swapaxes(-2, -3).reshape(b.shape)

    def determinant(self) -> Determinant:
        (m, n), outer, inner = self.orders, self.outer.determinant(), self.inner.determinant()
        pivots = outer.pivots[..., :, None] * inner.pivots[..., None, :]
        return Determinant(pivots.reshape(*pivots.shape[:-2], m * n), n * outer.log + m * inner.log)


def system_of(matrix: Value, width: Any = 1, depth: int = 0) -> System:
    """Returns the fastest system for a matrix and `width` right-hand sides. It is `Dense` if nothing is known."""
    order = matrix.shape[-1]
    if depth > _MAX_DEPTH or not is_static(order):
        return Dense(matrix)
    part = lambda x: system_of(x, width, depth + 1)
    zeros, is_on_cpu = envelope(matrix), matrix.context.model.platform == "cpu"
    below, above = zeros.bandwidths if zeros else (order, order)
    if zeros and (not below or not above):
        return _triangular(matrix, zeros)
    if len((parts := _kronecker_parts(matrix))[0]) > 1:
        return _kronecker(*parts, part)
    is_tridiagonal = is_on_cpu and below == above == 1 and order >= _TRIDIAGONAL_FROM
    if is_tridiagonal and known_at_most(width, max(order // 2, _TRIDIAGONAL_FROM)):
        return Tridiagonal(matrix)
    if zeros and (cut := best_cut(zeros)):
        return _blocks(matrix, zeros, cut, part)
    return _triangular_product(matrix) or Dense(matrix)


def needs_check(system: System, matrix: Value, is_transposed: bool = False) -> bool:
    """Whether the system takes other pivots than the LU of `matrix`, so that it may overflow where that does not.

    Rounding keeps LU's result finite for many matrices that are all but singular, even if the true one is out of range.
    A large Kronecker or tridiagonal matrix is not checked, since XLA would reserve its dense form in every call.
    """
    match system:
        case _ if matrix.context.options.allows("fast"):
            return False
        case Diagonal():
            return False
        case Triangular():
            return system.lower
        case Blocks():
            parts = system.first, system.second
            return system.below is not None or any(needs_check(x, matrix, is_transposed) for x in parts)
        case Kronecker():
            return is_small(matrix)
        case Tridiagonal():
            return is_transposed and is_small(matrix)
    return type(system) is MatrixProduct


def has_product(system: System) -> bool:
    """Whether it solves with two factors in turn, between which a value may leave the range."""
    parts = (system.first, system.second) if isinstance(system, Blocks) else ()
    return isinstance(system, MatrixProduct) or any(map(has_product, parts))


def best_cut(zeros: Envelope) -> int | None:
    """Returns the row nearest the middle that splits a matrix into two blocks. Two corners of zeros beat one."""
    order, (none_above, none_below) = zeros.columns, zeros.cuts
    for cuts, least in ((np.intersect1d(none_above, none_below), order / 8), ([*none_above, *none_below], order / 4)):
        cut = int(min(cuts, key=lambda cut: abs(2 * cut - order), default=0))
        if order >= _BLOCKS_FROM and min(cut, order - cut) >= least:
            return cut
    return None


def _blocks(matrix: Value, zeros: Envelope, cut: int, part: Callable[[Any], System]) -> Blocks:
    none_above, none_below = zeros.cuts
    above = None if cut in none_above else matrix[..., :cut, cut:]
    below = None if cut in none_below else matrix[..., cut:, :cut]
    return Blocks(part(matrix[..., :cut, :cut]), part(matrix[..., cut:, cut:]), cut, above, below)


def _unwrapped(matrix: Value) -> tuple[Value, bool, list[Value]]:
    """Strips transposes and scalings. Returns the rest, whether it was transposed, and the scalings in order."""
    is_flipped, scalings = False, []
    while (side := 0 if is_matrix_transpose(matrix) else scaled_side(matrix)) is not None:
        if is_matrix_transpose(matrix):
            is_flipped = not is_flipped
        else:
            scalings.append(matrix)
        matrix = matrix.inputs[side]
    return matrix, is_flipped, scalings[::-1]


def _scaled_as(x: Array, scaling: Value, by: Any = None) -> Array:
    """Negates, multiplies or divides `x` as `scaling` does. With `by`, its scalar is first multiplied by `2**by`."""
    if scaling.primitive is lax.neg_p:
        return -x
    scalar = _scalar(scaling) if by is None else shifted(_scalar(scaling), by)
    return x * scalar if scaling.primitive is lax.mul_p else x / scalar


def _scalar(scaling: Value) -> Value:
    return scaling.inputs[1 if scaled_side(scaling) == 0 else 0]


def _kronecker_parts(matrix: Any) -> tuple[list[Any], list[Value]]:
    """Returns the factors of nested Kronecker products, and the operations that scale any of the products."""
    core, is_flipped, scalings = _unwrapped(matrix)
    views = matrix.shape[-1] >= _KRONECKER_FROM and kronecker_factors(core.node)
    if not views:
        return [matrix], []
    factors, inner = zip(*(_kronecker_parts(_factor(core, *view)) for view in views), strict=True)
    return [x.mT if is_flipped else x for x in chain(*factors)], [*chain(*inner), *scalings]


def _kronecker(factors: list[Any], scalings: Sequence[Value], part: Callable[[Any], System]) -> System:
    """Returns the system of a Kronecker product, with its factors scaled to one magnitude.

    Each step of a solve then lies between the right-hand side and the result, so it overflows only if one of them does.
    """
    extra: Any = 0
    for scaling in scalings:
        size: Any = 0 if scaling.primitive is lax.neg_p else exponent(_scalar(scaling))
        factors[0] = _scaled_as(factors[0], scaling, -size)
        extra += -size if scaling.primitive is lax.div_p else size
    first, *others = evenly_scaled(factors, extra)

    def of_factor(x: Array) -> System:
        if type(system := part(x)) is Dense or has_product(system):
            return KroneckerFactor(x) if x.dtype.kind == "f" else Dense(x)
        return system

    system, order = of_factor(first), first.shape[-1]
    for factor in others:
        system, order = Kronecker(system, of_factor(factor), (order, factor.shape[-1])), order * factor.shape[-1]
    return system


def _triangular_product(matrix: Value) -> MatrixProduct | None:
    """Returns the system of a product of two triangular matrices, or None for any other matrix."""
    core, is_flipped, scalings = _unwrapped(matrix)
    operands = matrix_factors(core.node)
    if not operands or not all(_is_triangular_like(x, matrix) for x, _ in operands):
        return None
    systems: list[System] = []
    for x, flips in operands[::-1] if is_flipped else operands:
        factor = functools.reduce(_scaled_as, [] if systems else scalings, core.view(x))
        systems.append(_triangular(factor, envelope(x), flips != is_flipped))
    return MatrixProduct(*systems)


def _triangular(matrix: Array, zeros: Any, is_flipped: bool = False) -> Triangular:
    below, above = zeros.bandwidths
    return (Triangular if below or above else Diagonal)(matrix, not above, is_flipped)


def _is_identity(b: Value) -> bool:
    """Whether the solution is an inverse. That is built in a form whose structure later products can use."""
    return identity_axes(b.node) == {b.ndim - 2, b.ndim - 1}


def _identity_scale(b: Value) -> Array | None:
    """Returns the scalar `s` of each matrix if `b` is `where(eye, s, 0)`, as the gradient of a determinant has it."""
    while is_matrix_transpose(b):
        b = b.inputs[0]
    if b.primitive is not lax.select_n_p or not _is_identity(b.inputs[0]) or not is_diagonal(b):
        return None
    return b.inputs[2][..., :1, :1] if varying_axes(b.inputs[2].node).isdisjoint([b.ndim - 2, b.ndim - 1]) else None


def _inverse(system: System, like: Value, order: int, is_transposed: bool, scale: Array | None = None) -> Array:
    eye = jnp.broadcast_to(jnp.eye(order, dtype=like.dtype), (*like.shape[:-2], order, order))
    return system.solve(eye if scale is None else eye * scale, is_transposed)


def _is_triangular_like(factor: Any, matrix: Value) -> bool:
    zeros = envelope(factor)
    is_alike = (factor.shape, factor.dtype) == (matrix.shape, matrix.dtype)
    return is_alike and zeros is not None and 0 in zeros.bandwidths


def _factor(product: Value, node: Any, places: dict[int, int]) -> Array:
    order = next((node.shape[axis] for axis, place in places.items() if place == product.ndim - 1), 1)
    return spread(product.view(node), places, (*product.shape[:-2], order, order))


def _pivots(lu: Array, exchanges: Array) -> Array:
    """Returns numbers whose product is the determinant."""
    return negate_exchanged(diagonal(lu), exchanges)


def _error_of_log(lu: Array, permutation: Array, matrix: Array) -> Array:
    """Returns log det(A) - log det(L U) = trace(inv(L U) (A - L U)), to first order, or zero if it is too large.

    The leading bits of the factors multiply without rounding, so the residual is more precise than the type.
    """
    order, times = lu.shape[-1], functools.partial(jnp.matmul, precision="highest")
    bits = (jnp.finfo(lu.dtype).nmant - order.bit_length()) // 2

    def leading(x: Array, axis: int) -> Array:
        by = bits - 1 - exponent(jnp.abs(x).max(axis, keepdims=True))
        return shifted(jnp.round(shifted(x, by)), -by)

    lower, upper = jnp.tril(lu, -1) + jnp.eye(order, dtype=lu.dtype), jnp.triu(lu)
    left, right = leading(lower, -1), leading(upper, -2)
    rest = times(left, upper - right) + times(lower - left, upper)
    residual = permute_rows(matrix, permutation, False) - times(left, right) - rest
    error = diagonal(solve_factored(lu, permutation, residual, False, permute=lambda b, *_: b)).sum(-1)
    return jnp.where(jnp.abs(error) < 1, error, 0)
