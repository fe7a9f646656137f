"""Formulas from statistics, filtering and optimization, as the textbook prints them.

The experts factor by LU, as the originals do: a trace does not show that an argument is positive definite.
"""

import jax
import jax.numpy as jnp
from case import Case, integers, normal, positive_definite, weights
from jax.numpy.linalg import inv, slogdet, solve
from jax.scipy.linalg import lu_factor, lu_solve


def _log_abs_det(factors):
    return jnp.log(jnp.abs(jnp.diag(factors[0]))).sum()


def generalized_least_squares():
    def plain(x, omega, y):
        return inv(x.T @ inv(omega) @ x) @ x.T @ inv(omega) @ y

    def expert(x, omega, y):
        """One solve, with the regressors and the response side by side."""
        moments = x.T @ solve(omega, jnp.column_stack([x, y]))
        return solve(moments[:, :-1], moments[:, -1])

    return Case(plain, (normal(700, 24), positive_definite(700), normal(700)), expert)


def kalman_update():
    """The gain, and the mean and covariance after one measurement."""

    def plain(x, p, h, r, z):
        gain = p @ h.T @ inv(h @ p @ h.T + r)
        return gain, x + gain @ (z - h @ x), (jnp.eye(len(x)) - gain @ h) @ p

    def expert(x, p, h, r, z):
        """The covariance gets a low-rank update. The small inverse is applied often enough to pay."""
        hp = h @ p
        gain = p @ h.T @ inv(hp @ h.T + r)
        return gain, x + gain @ (z - h @ x), p - gain @ hp

    args = normal(900), positive_definite(900), normal(40, 900, scale=1 / 30), positive_definite(40)
    return Case(plain, (*args, normal(40)), expert)


def tikhonov_regularization():
    def plain(a, gamma, b):
        return inv(a.T @ a + gamma.T @ gamma) @ a.T @ b

    def expert(a, gamma, b):
        """One solve, for one vector."""
        return solve(a.T @ a + gamma.T @ gamma, b @ a)

    differences = jnp.eye(600) - jnp.eye(600, k=1)
    return Case(plain, (weights(1000, 600), differences, normal(1000)), expert)


def gaussian_process_posterior():
    """The predictive mean and variance, and the log marginal likelihood."""

    def plain(k, cross, prior, y, noise):
        noisy = k + noise**2 * jnp.eye(len(y))
        mean = cross.T @ inv(noisy) @ y
        covariance = prior - cross.T @ inv(noisy) @ cross
        evidence = -0.5 * (y @ inv(noisy) @ y + slogdet(noisy)[1] + len(y) * jnp.log(2 * jnp.pi))
        return mean, jnp.diag(covariance), evidence

    def expert(k, cross, prior, y, noise):
        """One factorization, and only the diagonal of the covariance."""
        factors = lu_factor(k + noise**2 * jnp.eye(len(y)))
        alpha = lu_solve(factors, y)
        variance = jnp.diag(prior) - jnp.sum(cross * lu_solve(factors, cross), 0)
        evidence = -0.5 * (y @ alpha + _log_abs_det(factors) + len(y) * jnp.log(2 * jnp.pi))
        return alpha @ cross, variance, evidence

    def kernel(a, b):
        return jnp.exp(-0.5 * jnp.sum((a[:, None] - b) ** 2, -1))

    train, test = normal(720, 5), normal(150, 5)
    kernels = kernel(train, train), kernel(train, test), kernel(test, test)
    return Case(plain, (*kernels, jnp.sin(train.sum(1)), jnp.float32(0.5)), expert)


def logistic_newton_step():
    """One step of iteratively reweighted least squares."""

    def plain(beta, x, y):
        p = jax.nn.sigmoid(x @ beta)
        w = jnp.diag(p * (1 - p))
        return beta + inv(x.T @ w @ x) @ x.T @ (y - p)

    def expert(beta, x, y):
        """The weights scale rows, and the Hessian is solved against the gradient."""
        p = jax.nn.sigmoid(x @ beta)
        return beta + solve((x.T * (p * (1 - p))) @ x, (y - p) @ x)

    args = normal(120, scale=0.05), normal(2500, 120), integers(2, 2500).astype(jnp.float32)
    return Case(plain, args, expert)


def woodbury_solve():
    """The solution of (A + U C V) x = b for a diagonal A, by the matrix inversion lemma."""

    def plain(diagonal, u, c, v, b):
        a = jnp.diag(diagonal)
        return (inv(a) - inv(a) @ u @ inv(inv(c) + v @ inv(a) @ u) @ v @ inv(a)) @ b

    def expert(diagonal, u, c, v, b):
        """Divisions by the diagonal, with the vector carried from right to left."""
        scaled = b / diagonal
        return scaled - u @ solve(inv(c) + (v / diagonal) @ u, v @ scaled) / diagonal

    u = weights(640, 20)
    return Case(plain, (1 + jnp.abs(normal(640)), u, positive_definite(20), u.T, normal(640)), expert)


def kronecker_system():
    """The log density of a matrix normal variable, less its constant."""

    def plain(rows, columns, x):
        covariance, vec = jnp.kron(columns, rows), x.T.ravel()
        return -0.5 * (vec @ solve(covariance, vec) + slogdet(covariance)[1])

    def expert(rows, columns, x):
        """Each Kronecker factor is factored alone."""
        left, right = lu_factor(rows), lu_factor(columns)
        quadratic = jnp.sum(x.T * lu_solve(right, lu_solve(left, x).T))
        return -0.5 * (quadratic + len(columns) * _log_abs_det(left) + len(rows) * _log_abs_det(right))

    return Case(plain, (positive_definite(40), positive_definite(26), normal(40, 26)), expert, rtol=1e-5)


def mahalanobis_distances():
    def plain(x, mean, covariance):
        return jnp.sqrt(jnp.diag((x - mean) @ inv(covariance) @ (x - mean).T))

    def expert(x, mean, covariance):
        """Only the diagonal. The inverse stays, as it is applied to thousands of points."""
        return jnp.sqrt(jnp.sum((x - mean) @ inv(covariance) * (x - mean), 1))

    return Case(plain, (normal(3000, 80), normal(80), positive_definite(80)), expert)


def equality_constrained_minimum():
    """The minimum of x'Qx / 2 + c'x subject to Ax = b, and its Lagrange multipliers."""

    def plain(q, c, a, b):
        multipliers = -inv(a @ inv(q) @ a.T) @ (b + a @ inv(q) @ c)
        return -inv(q) @ (c + a.T @ multipliers), multipliers

    def expert(q, c, a, b):
        """One factorization of Q serves its three uses."""
        factors = lu_factor(q)
        a_over_q = lu_solve(factors, a.T, trans=1).T
        multipliers = -solve(a_over_q @ a.T, b + a_over_q @ c)
        return -lu_solve(factors, c + multipliers @ a), multipliers

    return Case(plain, (positive_definite(800), normal(800), normal(30, 800), normal(30)), expert)


def gaussian_kl_divergence():
    """From a Gaussian with independent coordinates to a full one, as in mean-field variational inference."""

    def plain(mean0, variances0, mean1, sigma1):
        sigma0, shift = jnp.diag(variances0), mean1 - mean0
        log_ratio = slogdet(sigma1)[1] - slogdet(sigma0)[1]
        return 0.5 * (jnp.trace(inv(sigma1) @ sigma0) + shift @ inv(sigma1) @ shift - len(shift) + log_ratio)

    def expert(mean0, variances0, mean1, sigma1):
        """One factorization gives the inverse and the determinant. The diagonal matrix needs none."""
        factors, shift = lu_factor(sigma1), mean1 - mean0
        precision = lu_solve(factors, jnp.eye(len(shift)))
        log_ratio = _log_abs_det(factors) - jnp.log(jnp.abs(variances0)).sum()
        return 0.5 * (jnp.diag(precision) @ variances0 + shift @ precision @ shift - len(shift) + log_ratio)

    args = normal(560), 0.5 + jnp.abs(normal(560, seed=1)), normal(560, seed=2), positive_definite(560)
    return Case(plain, args, expert, rtol=1e-4)
