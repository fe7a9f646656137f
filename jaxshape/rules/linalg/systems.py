"""How to solve with a matrix and take its determinant, by the structure that it is known to have."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxshape.analysis.definiteness import looks_definite
from jaxshape.analysis.sizes import is_static, known_at_most
from jaxshape.analysis.solves import Solve
from jaxshape.analysis.structure import (
    Envelope,
    envelope,
    identity_axes,
    is_diagonal,
    kronecker_factors,
    matrix_factors,
)
from jaxshape.ir.linalg import Triangle, diagonal, negate_exchanged, permute_rows, signs, solve_factored, substitute
from jaxshape.rewrite.values import Value
from jaxshape.rules.linalg.arrays import block_diagonal, diagonal_matrix, scaled_side, spread
from jaxshape.rules.linalg.scales import evenly_scaled, exponent, shifted

# The orders from which each algorithm beats one LU factorization.
_KRONECKER_FROM = 48
_TRIDIAGONAL_FROM = 64
_BLOCKS_FROM = 96
_CHOLESKY_FROM = 256
_SPREAD = 16  # of the pivots, beyond which a matrix counts as ill conditioned
_MAX_DEPTH = 6  # of structures inside each other


class Determinant(NamedTuple):
    """`prod(pivots) * exp(log)`. The pivots are those of the whole matrix: logarithms of its factors could cancel."""

    pivots: Array
    log: Any = 0

    def signed_log(self) -> tuple[Array, Array]:
        """As `slogdet` gives it."""
        is_zero, sizes = jnp.any(self.pivots == 0, -1), jnp.abs(self.pivots)
        sign, log = signs(self.pivots).prod(-1), jnp.log(sizes).sum(-1) + self.log
        return jnp.where(is_zero, 0, sign), jnp.where(is_zero, -jnp.inf, log)


class System(Protocol):
    def solve(self, b: Any, is_transposed: bool) -> Array:
        """For right-hand sides in the shape `(*batch, order, width)`."""

    def determinant(self) -> Determinant: ...


@dataclass(frozen=True, eq=False)
class Dense:
    matrix: Array

    def solve(self, b: Any, is_transposed: bool) -> Array:
        (lu, _, permutation), leading = lax.linalg.lu(self.matrix), tuple(range(b.ndim - 2))
        return Solve([lu, permutation], b, b.ndim - 2, leading, is_transposed).emit()

    def determinant(self) -> Determinant:
        return Determinant(_pivots(*lax.linalg.lu(self.matrix)[:2]))


class Repeated(Dense):
    """A Kronecker factor. The error of its determinant counts many times, where those of a dense LU average out."""

    def determinant(self) -> Determinant:
        lu, exchanges, permutation = lax.linalg.lu(self.matrix)
        sizes = jnp.abs(pivots := _pivots(lu, exchanges))
        is_sound = jnp.all(sizes.min(-1) >= sizes.max(-1) / _SPREAD)
        unchanged = lambda lu, *_: jnp.zeros_like(lu, shape=lu.shape[:-2])
        return Determinant(pivots, lax.cond(is_sound, unchanged, _error_of_log, lu, permutation, self.matrix))


class Symmetric(Dense):
    """Cholesky takes half the work of LU, and shows by itself whether the matrix is positive definite."""

    def solve(self, b: Any, is_transposed: bool) -> Array:
        (lu, _, permutation), root, is_definite = _cholesky_or_lu(self.matrix)
        return Solve([lu, permutation, root, is_definite], b, 0, (), False).emit()

    def determinant(self) -> Determinant:
        (lu, exchanges, _), root, is_definite = _cholesky_or_lu(self.matrix)
        return Determinant(jnp.where(is_definite, diagonal(root) ** 2, _pivots(lu, exchanges)))


class Tridiagonal(Dense):
    """LAPACK's tridiagonal solver pivots as LU does."""

    def solve(self, b: Any, is_transposed: bool) -> Array:
        matrix, rows = self.matrix.mT if is_transposed else self.matrix, jnp.arange(self.matrix.shape[-1])
        below = jnp.where(rows > 0, diagonal(matrix, -1), 0)
        above = jnp.where(rows < len(rows) - 1, diagonal(matrix, 1), 0)
        bands = [below, diagonal(matrix), above]
        if is_transposed:  # LU would not mind the sizes of these rows, which are its columns, in choosing pivots
            by = -exponent(functools.reduce(jnp.maximum, map(jnp.abs, bands)))
            bands, b = [shifted(x, by) for x in bands], shifted(b, by[..., None])
        return lax.linalg.tridiagonal_solve(bands[0], bands[1], bands[2], b)


@dataclass(frozen=True, eq=False)
class Triangular:
    matrix: Array
    lower: bool

    def solve(self, b: Any, is_transposed: bool) -> Array:
        return substitute(self.matrix, b, Triangle(self.lower), is_transposed)

    def determinant(self) -> Determinant:
        return Determinant(diagonal(self.matrix))


class Diagonal(Triangular):
    def solve(self, b: Any, is_transposed: bool) -> Array:
        if _is_identity(b):
            return diagonal_matrix(1 / diagonal(self.matrix))
        return b / diagonal(self.matrix)[..., None]


@dataclass(frozen=True, eq=False)
class Transposed:
    system: System

    def solve(self, b: Any, is_transposed: bool) -> Array:
        return self.system.solve(b, not is_transposed)

    def determinant(self) -> Determinant:
        return self.system.determinant()


@dataclass(frozen=True, eq=False)
class Product:
    left: System
    right: System

    def solve(self, b: Any, is_transposed: bool) -> Array:
        first, second = (self.right, self.left) if is_transposed else (self.left, self.right)
        return second.solve(first.solve(b, is_transposed), is_transposed)

    def determinant(self) -> Determinant:
        left, right = self.left.determinant().pivots, self.right.determinant().pivots
        is_lost = (left * right == 0) & (left != 0) & (right != 0)
        logs = jnp.where(is_lost, jnp.log(jnp.abs(left)) + jnp.log(jnp.abs(right)), 0)
        return Determinant(jnp.where(is_lost, signs(left) * signs(right), left * right), logs.sum(-1))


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
        if width == m * n and is_diagonal(b):  # the gradient of a determinant solves for a multiple of the identity
            outer, inner = _inverse(self.outer, b, m, is_transposed), _inverse(self.inner, b, n, is_transposed)
            inverse = (outer[..., :, None, :, None] * inner[..., None, :, None, :]).reshape(b.shape)
            return inverse if _is_identity(b) else inverse * diagonal(b)[..., None, :]
        x = self.outer.solve(b.reshape(*batch, m, n * width), is_transposed)
        x = x.reshape(*batch, m, n, width).swapaxes(-2, -3).reshape(*batch, n, m * width)
        return self.inner.solve(x, is_transposed).reshape(*batch, n, m, width).swapaxes(-2, -3).reshape(b.shape)

    def determinant(self) -> Determinant:
        (m, n), outer, inner = self.orders, self.outer.determinant(), self.inner.determinant()
        pivots = outer.pivots[..., :, None] * inner.pivots[..., None, :]
        return Determinant(pivots.reshape(*pivots.shape[:-2], m * n), n * outer.log + m * inner.log)


def system_of(matrix: Value, width: Any = 1, depth: int = 0) -> System:
    """The best way to solve for so many right-hand sides. A plain `Dense` if nothing is known."""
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
    if product := _triangular_product(matrix):
        return product
    is_real_matrix = matrix.ndim == 2 and jnp.issubdtype(matrix.dtype, jnp.floating)
    may_try_cholesky = is_on_cpu and is_real_matrix and order >= _CHOLESKY_FROM
    return Symmetric(matrix) if may_try_cholesky and looks_definite(matrix.node) else Dense(matrix)


def best_cut(zeros: Envelope) -> int | None:
    """Where to split into two blocks: nearest the middle, and where both corners are zero if that can be."""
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
    """What is behind transpositions and scalings, whether it is transposed, and the scalings, innermost first."""
    is_flipped, scalings = False, []
    while (side := 0 if is_transpose(matrix) else scaled_side(matrix)) is not None:
        if is_transpose(matrix):
            is_flipped = not is_flipped
        else:
            scalings.append(matrix)
        matrix = matrix.inputs[side]
    return matrix, is_flipped, scalings[::-1]


def _scaled_as(scaling: Value, x: Array, by: Any = None) -> Array:
    """`x` under the same operation, perhaps with the scalar times `2**by`."""
    if scaling.primitive is lax.neg_p:
        return -x
    scalar = _scalar(scaling) if by is None else shifted(_scalar(scaling), by)
    return x * scalar if scaling.primitive is lax.mul_p else x / scalar


def _scalar(scaling: Value) -> Value:
    return scaling.inputs[1 if scaled_side(scaling) == 0 else 0]


def _kronecker_parts(matrix: Any) -> tuple[list[Any], list[Value]]:
    """The factors of nested Kronecker products, and the scalings among them."""
    core, is_flipped, scalings = _unwrapped(matrix)
    views = matrix.shape[-1] >= _KRONECKER_FROM and kronecker_factors(core.node)
    if not views:
        return [matrix], []
    factors, inner = zip(*(_kronecker_parts(_factor(core, *view)) for view in views), strict=True)
    return [x.mT if is_flipped else x for x in chain(*factors)], [*chain(*inner), *scalings]


def _kronecker(factors: list[Any], scalings: Sequence[Value], part: Callable[[Any], System]) -> System:
    """The factors are brought to one size. Then each step of a solve lies between its right-hand side and result."""
    extra: Any = 0
    for scaling in scalings:
        size: Any = 0 if scaling.primitive is lax.neg_p else exponent(_scalar(scaling))
        factors[0] = _scaled_as(scaling, factors[0], -size)
        extra += -size if scaling.primitive is lax.div_p else size
    first, *others = evenly_scaled(factors, extra)
    of_factor = lambda x: Repeated(x) if type(system := part(x)) is Dense and x.dtype.kind == "f" else system
    system, order = of_factor(first), first.shape[-1]
    for factor in others:
        system, order = Kronecker(system, of_factor(factor), (order, factor.shape[-1])), order * factor.shape[-1]
    return system


def _triangular_product(matrix: Value) -> Product | None:
    """The diagonals of the factors are brought to the same sizes, as those of `l @ l.T` are."""
    core, is_flipped, scalings = _unwrapped(matrix)
    operands = matrix_factors(core.node)
    if not operands or not all(_is_triangular_like(x, matrix) for x, _ in operands):
        return None
    sides = [(core.view(x), flips != is_flipped) for x, flips in (operands[::-1] if is_flipped else operands)]
    stored = [x for x, _ in sides]

    def balanced(left: Array, right: Array) -> list[Array]:
        by = (exponent(diagonal(right)) - exponent(diagonal(left))) >> 1
        inner = [-2 if sides[0][1] else -1, -1 if sides[1][1] else -2]  # the axes that the product sums over
        return [
            shifted(x, jnp.expand_dims(k, -3 - at)) for x, k, at in zip((left, right), (by, -by), inner, strict=True)
        ]

    left, right = stored if stored[0] is stored[1] else balanced(*stored)
    for scaling in scalings:
        left, right = balanced(_scaled_as(scaling, left), right)
    systems = [_triangular(x, envelope(like.node)) for x, like in zip((left, right), stored, strict=True)]
    return Product(*(Transposed(x) if flips else x for x, (_, flips) in zip(systems, sides, strict=True)))


def _triangular(matrix: Array, zeros: Any) -> Triangular:
    below, above = zeros.bandwidths
    return (Triangular if below or above else Diagonal)(matrix, lower=not above)


def _is_identity(b: Value) -> bool:
    """Then the solution is an inverse, and is built with its structure in a form that products see through."""
    return identity_axes(b.node) == {b.ndim - 2, b.ndim - 1}


def _inverse(system: System, like: Value, order: int, is_transposed: bool) -> Array:
    eye = jnp.broadcast_to(jnp.eye(order, dtype=like.dtype), (*like.shape[:-2], order, order))
    return system.solve(eye, is_transposed)


def is_transpose(matrix: Value) -> bool:
    last = matrix.ndim - 1
    return matrix.primitive is lax.transpose_p and tuple(matrix.permutation) == (*range(last - 1), last, last - 1)


def _is_triangular_like(factor: Any, matrix: Value) -> bool:
    zeros = envelope(factor)
    is_alike = (factor.shape, factor.dtype) == (matrix.shape, matrix.dtype)
    return is_alike and zeros is not None and 0 in zeros.bandwidths


def _factor(product: Value, node: Any, places: dict[int, int]) -> Array:
    order = next((node.shape[axis] for axis, place in places.items() if place == product.ndim - 1), 1)
    return spread(product.view(node), places, (*product.shape[:-2], order, order))


@jax.jit
def _cholesky_or_lu(matrix: Array) -> Any:
    """The LU factors, the Cholesky factor, and whether that is safe to use. If it is, the LU factors are zeros."""
    order = len(matrix)
    root = lax.linalg.cholesky_p.bind(matrix.T)  # the same matrix, as LAPACK lays it out
    # A pivot that is mere rounding could hide a singular matrix.
    is_definite = jnp.all(diagonal(root) ** 2 > math.sqrt(order) * jnp.finfo(matrix.dtype).eps * diagonal(matrix))
    unused = lambda: (jnp.zeros_like(matrix), *[jnp.zeros_like(matrix, "int32", shape=order)] * 2)
    return lax.cond(is_definite, unused, lambda: tuple(lax.linalg.lu(matrix.T))), root, is_definite


def _pivots(lu: Array, exchanges: Array) -> Array:
    return negate_exchanged(diagonal(lu), exchanges)


def _error_of_log(lu: Array, permutation: Array, matrix: Array) -> Array:
    """log det(A) - log det(L U) = trace(inv(L U) (A - L U)), to first order. Zero where that order is not enough.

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
