"""How to solve with a matrix and take its determinant, by the structure that it is known to have."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxshape.analysis.definiteness import looks_definite
from jaxshape.analysis.envelope import Envelope
from jaxshape.analysis.masks import identity_axes
from jaxshape.analysis.sizes import is_static, known_at_most
from jaxshape.analysis.structure import kronecker_factors, matrix_factors
from jaxshape.analysis.zeros import envelope
from jaxshape.ir import compat
from jaxshape.passes.linalg.arrays import block_diagonal, diagonal, diagonal_matrix, scaled_side, spread
from jaxshape.passes.linalg.solves import Solve, Triangle, substitute
from jaxshape.rewrite.values import Value

# The orders from which each algorithm beats one LU factorization.
_KRONECKER_FROM = 48
_TRIDIAGONAL_FROM = 64
_BLOCKS_FROM = 96
_CHOLESKY_FROM = 256
_MAX_DEPTH = 6  # of structures inside each other

SignedLog = tuple[Array, Array]  # a determinant, as `slogdet` gives it


class System(Protocol):
    def solve(self, b: Any, is_transposed: bool) -> Array:
        """For right-hand sides in the shape `(*batch, order, width)`."""

    def slogdet(self) -> SignedLog: ...


@dataclass(frozen=True, eq=False)
class Dense:
    matrix: Array

    def solve(self, b: Any, is_transposed: bool) -> Array:
        (lu, _, permutation), leading = lax.linalg.lu(self.matrix), tuple(range(b.ndim - 2))
        return Solve([self.matrix, lu, permutation], None, is_transposed, b, b.ndim - 2, leading).emit()

    def slogdet(self) -> SignedLog:
        return _determinant(*lax.linalg.lu(self.matrix)[:2])


class Symmetric(Dense):
    """Cholesky takes half the work of LU, and shows by itself whether the matrix is positive definite."""

    def solve(self, b: Any, is_transposed: bool) -> Array:
        (lu, _, permutation), root, is_definite = _cholesky_or_lu(self.matrix)
        return Solve([self.matrix, lu, permutation, root, is_definite], None, False, b, 0, ()).emit()

    def slogdet(self) -> SignedLog:
        (lu, pivots, _), root, is_definite = _cholesky_or_lu(self.matrix)
        sign, log = _determinant(lu, pivots)
        return jnp.where(is_definite, 1, sign), jnp.where(is_definite, 2 * jnp.log(diagonal(root)).sum(), log)


class Tridiagonal(Dense):
    """LAPACK's tridiagonal solver pivots as LU does."""

    def solve(self, b: Any, is_transposed: bool) -> Array:
        matrix, rows = self.matrix.mT if is_transposed else self.matrix, jnp.arange(self.matrix.shape[-1])
        below = jnp.where(rows > 0, diagonal(matrix, -1), 0)
        above = jnp.where(rows < len(rows) - 1, diagonal(matrix, 1), 0)
        return lax.linalg.tridiagonal_solve(below, diagonal(matrix), above, b)


@dataclass(frozen=True, eq=False)
class Triangular:
    matrix: Array
    lower: bool

    def solve(self, b: Any, is_transposed: bool) -> Array:
        return substitute(self.matrix, b, Triangle(self.lower), is_transposed)

    def slogdet(self) -> SignedLog:
        return _signed_log(diagonal(self.matrix))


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

    def slogdet(self) -> SignedLog:
        return self.system.slogdet()


@dataclass(frozen=True, eq=False)
class Scaled:
    system: System
    scale: Array
    order: int

    def solve(self, b: Any, is_transposed: bool) -> Array:
        return self.system.solve(b, is_transposed) / self.scale

    def slogdet(self) -> SignedLog:
        return _times(self.system.slogdet(), _power(_signed_log(self.scale[None]), self.order))


@dataclass(frozen=True, eq=False)
class Product:
    left: System
    right: System

    def solve(self, b: Any, is_transposed: bool) -> Array:
        first, second = (self.right, self.left) if is_transposed else (self.left, self.right)
        return second.solve(first.solve(b, is_transposed), is_transposed)

    def slogdet(self) -> SignedLog:
        return _times(self.left.slogdet(), self.right.slogdet())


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

    def slogdet(self) -> SignedLog:
        return _times(self.first.slogdet(), self.second.slogdet())


@dataclass(frozen=True, eq=False)
class Kronecker:
    """inv(A ⊗ B) = inv(A) ⊗ inv(B), and det(A ⊗ B) = det(A)^n det(B)^m for orders m and n."""

    outer: System
    inner: System
    orders: tuple[int, int]

    def solve(self, b: Any, is_transposed: bool) -> Array:
        (*batch, _, width), (m, n) = b.shape, self.orders
        if _is_identity(b):
            outer, inner = _inverse(self.outer, b, m, is_transposed), _inverse(self.inner, b, n, is_transposed)
            return (outer[..., :, None, :, None] * inner[..., None, :, None, :]).reshape(b.shape)
        x = self.outer.solve(b.reshape(*batch, m, n * width), is_transposed)
        x = x.reshape(*batch, m, n, width).swapaxes(-2, -3).reshape(*batch, n, m * width)
        return self.inner.solve(x, is_transposed).reshape(*batch, n, m, width).swapaxes(-2, -3).reshape(b.shape)

    def slogdet(self) -> SignedLog:
        m, n = self.orders
        return _times(_power(self.outer.slogdet(), n), _power(self.inner.slogdet(), m))


_FACTORED = (Kronecker, Product, Scaled, Transposed)  # what no envelope shows


def system_of(matrix: Value, width: Any = 1, depth: int = 0) -> System:
    """The best way to solve for so many right-hand sides. A plain `Dense` if nothing is known."""
    order = matrix.shape[-1]
    if depth > _MAX_DEPTH or not is_static(order):
        return Dense(matrix)
    part = lambda x: system_of(x, width, depth + 1)
    zeros, is_on_cpu = envelope(matrix), matrix.context.model.platform == "cpu"
    below, above = zeros.bandwidths if zeros else (order, order)
    if not below or not above:
        return (Triangular if below or above else Diagonal)(matrix, lower=not above)
    if _is_transpose(matrix) and any(user.primitive is lax.linalg.lu_p for user in matrix.inputs[0].users):
        return Transposed(part(matrix.inputs[0]))
    if order >= _KRONECKER_FROM and (views := kronecker_factors(matrix.node)):
        outer, inner = (_factor(matrix, *view) for view in views)
        return Kronecker(part(outer), part(inner), (outer.shape[-1], inner.shape[-1]))
    is_tridiagonal = is_on_cpu and below == above == 1 and order >= _TRIDIAGONAL_FROM
    if is_tridiagonal and known_at_most(width, max(order // 2, _TRIDIAGONAL_FROM)):
        return Tridiagonal(matrix)
    if zeros and (cut := best_cut(zeros)):
        return _blocks(matrix, zeros, cut, part)
    if (operands := matrix_factors(matrix.node)) and all(_is_triangular_like(x, matrix) for x, _ in operands):
        left, right = (Transposed(part(matrix.view(x))) if flips else part(matrix.view(x)) for x, flips in operands)
        return Product(left, right)
    if _is_transpose(matrix) and isinstance(whole := part(matrix.inputs[0]), _FACTORED):
        return Transposed(whole)
    if (side := scaled_side(matrix)) is not None and isinstance(whole := part(matrix.inputs[side]), _FACTORED):
        scalars = [jnp.ones((), x.dtype) if at == side else x for at, x in enumerate(matrix.inputs)]
        return Scaled(whole, compat.bind(matrix.primitive, scalars, matrix.params), order)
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


def _is_identity(b: Value) -> bool:
    """Then the solution is an inverse, and is built with its structure in a form that products see through."""
    return identity_axes(b.node) == {b.ndim - 2, b.ndim - 1}


def _inverse(system: System, like: Value, order: int, is_transposed: bool) -> Array:
    eye = jnp.broadcast_to(jnp.eye(order, dtype=like.dtype), (*like.shape[:-2], order, order))
    return system.solve(eye, is_transposed)


def _is_transpose(matrix: Value) -> bool:
    last = matrix.ndim - 1
    return matrix.primitive is lax.transpose_p and tuple(matrix.permutation) == (*range(last - 1), last, last - 1)


def _is_triangular_like(factor: Any, matrix: Value) -> bool:
    zeros = envelope(factor)
    is_alike = (factor.shape, factor.dtype) == (matrix.shape, matrix.dtype)
    return is_alike and zeros is not None and 0 in zeros.bandwidths


def _factor(product: Value, node: Any, places: dict[int, int]) -> Array:
    order = next(node.shape[axis] for axis, place in places.items() if place == product.ndim - 1)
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


def _determinant(lu: Array, pivots: Array) -> SignedLog:
    entries = diagonal(lu)
    return _signed_log(jnp.where(pivots == lax.iota(pivots.dtype, pivots.shape[-1]), entries, -entries))


def _signed_log(entries: Array) -> SignedLog:
    """Of the product along the last axis."""
    is_zero, sizes = jnp.any(entries == 0, -1), jnp.abs(entries)
    is_complex = jnp.issubdtype(entries.dtype, jnp.complexfloating)
    signs = entries / sizes if is_complex else jnp.where(entries < 0, -1, jnp.ones_like(entries))
    return jnp.where(is_zero, 0, signs.prod(-1)), jnp.where(is_zero, -jnp.inf, jnp.log(sizes).sum(-1))


def _power(determinant: SignedLog, exponent: int) -> SignedLog:
    sign, log = determinant
    return sign**exponent, exponent * log


def _times(left: SignedLog, right: SignedLog) -> SignedLog:
    sign = left[0] * right[0]
    return jnp.where(sign == 0, 0, sign), jnp.where(sign == 0, -jnp.inf, left[1] + right[1])
