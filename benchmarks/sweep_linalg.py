"""Each family of linear algebra rules, on both sides of the sizes where it stops paying.

No case may be slower than `jax.jit`. A name holds the case's sizes.
"""

import functools
import itertools

import jax
import jax.numpy as jnp
from case import Case, normal, positive_definite, weights
from jax.numpy.linalg import cholesky, inv, slogdet, solve
from jax.scipy.linalg import block_diag, solve_triangular


def _sweep(*points):
    """Declares one case for each tuple of sizes."""

    def declare(build):
        for sizes in points:
            case = functools.wraps(build)(lambda sizes=sizes: build(*sizes))
            del case.__wrapped__
            case.__name__ = "_".join([build.__name__.lstrip("_"), *map(str, sizes)])
            globals()[case.__name__] = case

    return declare


def _stack(count, order):
    root = normal(count, order, order, scale=order**-0.5)
    return root @ root.mT + jnp.eye(order)


@_sweep((8, 1), (8, 8), (32, 16), (32, 32), (32, 64), (128, 128), (128, 192), (128, 512), (400, 800), (400, 1600))
def _inverse_times(order, width):
    return Case(lambda a, b: inv(a) @ b, (positive_definite(order), normal(order, width)))


@_sweep((64, 4), (64, 8), (64, 16), (256, 16), (256, 48))
def _inverse_reused(order, uses):
    def plain(a, x):
        inverse = inv(a)
        for _ in range(uses):
            x = jnp.tanh(inverse @ x)
        return x

    return Case(plain, (positive_definite(order), normal(order)))


@_sweep((128, 500))
def _inverse_in_loop(order, trips):
    def plain(a, xs):
        return jax.lax.scan(lambda x, u: (inv(a) @ (x + u), None), xs[0], xs)[0]

    return Case(plain, (positive_definite(order), normal(trips, order)))


@_sweep((4, 8192), (16, 512), (32, 128), (64, 32), (256, 32), (256, 64), (512, 128), (512, 512))
def _wide_solve(order, width):
    return Case(solve, (positive_definite(order), normal(order, width)))


@_sweep((16, 512), (64, 32), (512, 128))
def _wide_substitution(order, width):
    return Case(solve_triangular, (positive_definite(order), normal(order, width)))


@_sweep((8, 64), (32, 8192), (256, 2048))
def _fast_wide_solve(order, width):
    return Case(solve, (positive_definite(order), normal(order, width)), options={"numerics": "fast"})


@_sweep((24, 1, 64), (256, 4, 1024), (256, 128, 256))
def _low_rank_solve(order, rank, width):
    args = positive_definite(order), normal(order, rank), normal(rank, width)
    return Case(lambda a, u, v: solve(a, u @ v), args)


@_sweep((16, 8), (256, 512))
def _definite_solve_times(order, width):
    args = positive_definite(order), normal(order, width), normal(width)
    return Case(lambda a, b, v: jax.scipy.linalg.solve(a, b, assume_a="pos") @ v, args)


@_sweep((4,), (32,), (512,))
def _diagonal_covariance(order):
    def plain(scale, x):
        return jax.scipy.stats.multivariate_normal.logpdf(x, jnp.zeros(order), jnp.diag(scale**2 + 1))

    return Case(plain, (normal(order), normal(64, order)))


@_sweep((64, 2), (128, 24), (1024, 8))
def _projection_in_loop(order, rank):
    def plain(u, x):
        projection = jnp.eye(order) - u @ u.T
        return jax.lax.scan(lambda x, _: (jnp.tanh(projection @ x), None), x, length=20)[0]

    return Case(plain, (weights(order, rank), normal(order)))


@_sweep((2, 16), (2, 24), (7, 7), (16, 16))
def _kronecker(outer, inner):
    args = positive_definite(outer), positive_definite(inner), normal(outer * inner)
    return Case(lambda a, b, y: solve(jnp.kron(a, b), y), args)


@_sweep((32, 32), (12, 84), (48, 48), (200, 200))
def _blocks(first, second):
    args = positive_definite(first), positive_definite(second), normal(first + second)
    return Case(lambda a, b, y: solve(block_diag(a, b), y), args)


@_sweep((48,), (128,), (400,))
def _block_inverse(order):
    blocks = positive_definite(order), positive_definite(order, seed=1)
    return Case(lambda a, b: inv(block_diag(a, b)), blocks)


@_sweep((24, 72, 1), (48, 48, 96), (200, 200, 1), (200, 200, 800))
def _block_triangle(first, second, width):
    def plain(a, b, corner, y):
        return solve(jnp.block([[a, corner], [jnp.zeros((second, first)), b]]), y)

    blocks = positive_definite(first), positive_definite(second), weights(first, second)
    return Case(plain, (*blocks, normal(first + second, width)))


@_sweep((32, 1), (64, 1), (64, 64), (256, 256), (512, 1))
def _tridiagonal(order, width):
    def plain(d, e, b):
        return solve(jnp.diag(4 + d**2) + jnp.diag(e, 1) + jnp.diag(e, -1), b)

    return Case(plain, (normal(order), normal(order - 1), normal(order, width)))


@_sweep((8, 4), (512, 4), (16, 128))
def _shared_factor(count, order):
    def plain(a, b):
        return solve_triangular(cholesky(jnp.broadcast_to(a, (count, order, order))), b, lower=True)

    return Case(plain, (positive_definite(order), normal(count, order, 1)))


@_sweep(
    (128, 3, 1),
    (256, 3, 1),
    (512, 4, 8),
    (4096, 5, 1),
    (512, 5, 2),
    (512, 5, 5),
    (512, 6, 1),
    (512, 6, 2),
    (16384, 6, 1),
    (1024, 8, 1),
    (1024, 8, 8),
)
def _tiny_solves(count, order, width):
    return Case(solve, (_stack(count, order), normal(count, order, width)))


@_sweep((256, 2), (256, 4), (1024, 5), (8192, 6), (4096, 7))
def _tiny_cholesky(count, order):
    return Case(cholesky, (_stack(count, order),))


@_sweep((256, 3), (512, 4), (4096, 5))
def _tiny_determinants(count, order):
    return Case(slogdet, (_stack(count, order),))


@_sweep((256, 3), (4096, 5), (16384, 6))
def _tiny_log_determinants(count, order):
    """Nothing but the elimination reads the pivots."""
    return Case(lambda a: slogdet(a)[1], (_stack(count, order),))


@_sweep(*itertools.product((256, 16384), (2, 3, 4, 8), (1, 3, 8)))
def _tiny_products(count, order, width):
    return Case(jnp.matmul, (normal(count, order, order), normal(count, order, width, seed=1)))


@_sweep(*itertools.product((2048,), (3, 4, 6, 8)))
def _tiny_products_among_other_work(count, order):
    stacks = normal(count, order, order), normal(count, order, order, seed=1)
    return Case(lambda a, b: jnp.sum((jnp.sin(a) @ jnp.cos(b)) ** 2, (1, 2)), stacks)


@_sweep(*itertools.product((512, 16384), (2, 3, 4)))
def _function_of_tiny_products(count, order):
    return Case(lambda a, b: jnp.tanh(a @ b), (normal(count, order, order), normal(count, order, order, seed=1)))


@_sweep(*itertools.product(("int32", "complex64"), (256, 16384), (2, 8), (1, 8)))
def _tiny_products_of(dtype, count, order, width):
    factors = normal(count, order, order, scale=9), normal(count, order, width, seed=1, scale=9)
    return Case(jnp.matmul, tuple(x.astype(dtype) for x in factors))


@_sweep(*itertools.product((4096, 100_000), (2, 3, 8), (1, 4, 8)))
def _points_times_matrix(count, order, width):
    return Case(lambda x, w: x @ w.T + 1, (normal(count, order), normal(width, order)))


@_sweep((1, 4096, 4), (1, 65536, 8), (64, 64, 3), (256, 16, 8))
def _narrow_network(stacks, count, width):
    def loss(w, x):
        for _ in range(3):
            x = jnp.tanh(x @ w)
        return jnp.sum(x**2)

    return Case(jax.grad(loss), (weights(stacks, width, width), normal(stacks, count, width)))
