"""Sums of products, as random expressions in many spellings."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_SIZES = (1, 2, 3, 4, 4, 6, 6, 12, 17, 24)


def _matmul(draw, a, b):
    return draw.choice(
        [
            jnp.matmul,
            lambda a, b: jnp.einsum("ij,jk", a, b),
            lambda a, b: jnp.tensordot(b, a, (0, 1)).T,
            lambda a, b: jax.vmap(jnp.dot, (0, None))(a, b),
            lambda a, b: (a[:, :, None] * b).sum(1, dtype=a.dtype),
        ]
    )(a, b)


def _divisor(draw, n):
    return draw.choice([d for d in range(1, n + 1) if n % d == 0])


def _indices(draw, count, length, slack=0):
    return draw.argument(draw.rng.integers(-slack, length + slack, count).astype(draw.choice(["int32", "int8"])))


def _matrix(draw, m, n, dtype, depth):
    """An expression of shape (m, n)."""
    if depth <= 0:
        return draw.array((m, n), dtype)
    sub = lambda m, n: _matrix(draw, m, n, dtype, depth - draw.choice([1, 1, 2]))
    vector = lambda n: sub(n, 1)[:, 0] if draw.chance(0.3) else draw.array((n,), dtype)
    k, p, q = draw.size(_SIZES), _divisor(draw, m), _divisor(draw, n)
    shared = lambda x: x * draw.choice([x, x[::-1], x.sum(0, dtype=dtype)]) + _matmul(draw, sub(m, m), x)
    spellings = [
        *[lambda: _matmul(draw, sub(m, k), sub(k, n))] * 5,
        lambda: sub(n, m).T,
        lambda: sub(m, n) * sub(m, n),
        lambda: sub(m, n) + sub(m, n),
        lambda: sub(m, n) - sub(m, n),
        lambda: -sub(m, n) * vector(n) * 2,
        lambda: sub(m, n) / (2 + abs(draw.fresh((m, 1), dtype))) if jnp.issubdtype(dtype, jnp.inexact) else sub(m, n),
        lambda: shared(sub(m, n)),
        lambda: jnp.outer(vector(m), vector(n)),
        lambda: jnp.kron(sub(p, q), sub(m // p, n // q)),
        lambda: jnp.eye(m, n, draw.choice([0, 0, 1, -2]), dtype),
        lambda: _matmul(draw, jnp.diag(vector(m)), sub(m, n)),
        lambda: jnp.diag(vector(m - 1), draw.choice([1, -1])) if m == n > 1 else jnp.ones((m, n), dtype),
        lambda: jnp.broadcast_to(vector(n), (m, n)),
        lambda: jnp.repeat(sub(p, n), m // p, 0),
        lambda: jnp.tile(sub(p, q), (m // p, n // q)),
        lambda: sub(m * q, n // q).reshape(m, n),
        lambda: jax.nn.one_hot(_indices(draw, m, n, slack=1), n, dtype=dtype),
        lambda: jnp.where(jnp.arange(m)[:, None] == _indices(draw, n, m, slack=1), sub(m, n), 0),
        lambda: sub(k, n)[_indices(draw, m, k, slack=2)],
        lambda: jnp.take_along_axis(sub(m, k), _indices(draw, (m, n), k), 1),
        lambda: sub(k, p)[_indices(draw, (m, n), k), _indices(draw, (m, 1), p)],
        lambda: jnp.zeros((m, n), dtype).at[_indices(draw, k, m, slack=2)].add(sub(k, n)),
        lambda: sub(m, n).at[_indices(draw, k, m, slack=2)].add(sub(k, n)),
        lambda: jnp.zeros((m, n), dtype).at[jnp.arange(m), _indices(draw, m, n, slack=2)].set(vector(m)),
        lambda: jax.nn.one_hot(_indices(draw, m, n, slack=1), n, dtype=np.int8).astype(dtype),
        lambda: jnp.conj(sub(m, n)),
        lambda: sub(2 * m + 1, n + k)[1::2, k:],
        lambda: lax.dynamic_slice(sub(m + k, n), (_indices(draw, (), k, slack=3).astype(np.int32), 0), (m, n)),
        lambda: jnp.pad(sub(p, q), ((m - p, 0), (0, n - q))),
        lambda: jnp.concatenate([sub(m, n // 2), sub(m, n - n // 2)], 1) if n > 1 else sub(m, n),
    ]
    return draw.choice(spellings)()


def _expression(draw, m, n):
    # Narrow floats would overflow in a deep product, in the original too.
    return _matrix(draw, m, n, jnp.dtype(draw.dtype(("float32", "complex64", "int32", "int8", "uint32"))), 3)


def matrix_expression(draw):
    return draw.unshared(_expression(draw, draw.size(_SIZES), draw.size(_SIZES)))


def applied_to_a_vector(draw):
    x = _expression(draw, draw.size(_SIZES), draw.size(_SIZES))
    return draw.unshared(x @ draw.array(x.shape[1:], x.dtype))


def reduced_expression(draw):
    x = _expression(draw, *[draw.size(_SIZES)] * 2)
    reductions = [jnp.trace, jnp.diagonal, jnp.sum, lambda x: x.sum(0), lambda x: jnp.diagonal(x, 1), lambda x: x[-1]]
    return draw.unshared(draw.choice(reductions)(x))


def batched_chain(draw):
    dtype, (b, m, k, n) = draw.dtype(), (draw.size((0, 1, 2, 3, 8, 9)) for _ in range(4))
    return draw.array((b, m, k), dtype) @ draw.array((b, k, n), dtype) @ draw.array((n,), dtype)


def jacobian_product(draw):
    n, activation = draw.size((8, 24, 33)), draw.choice([jnp.tanh, jax.nn.relu, jax.nn.softplus])
    w, x, v = draw.fresh((n, n)) / 4, draw.fresh((n,)), draw.array((n,))
    layer = draw.choice([lambda x: activation(x @ w), lambda x: x + activation(w @ x)])
    jacobian = draw.choice([jax.jacfwd, jax.jacrev])(lambda x: layer(layer(x)))(x)
    return draw.unshared(draw.choice([lambda j: j @ v, lambda j: v @ j, jnp.trace, lambda j: j.sum(1)])(jacobian))
