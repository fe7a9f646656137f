"""Well-conditioned matrices with a structure, and all that is done with them."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.numpy.linalg import cholesky, det, inv, slogdet, solve
from jax.scipy import linalg


def _matrix(draw, n, dtype, depth=2):
    noise = lambda *shape: draw.fresh(shape, dtype) / (4 * shape[-1])
    entries, eye = lambda: 2 + draw.fresh((n,), dtype) / 4, jnp.eye(n, dtype=dtype)
    band = lambda k: jnp.diag(draw.fresh((n - abs(k),), dtype) / 8, k)
    gram = lambda x: x.conj().T @ x if draw.chance(0.5) else (x.T * draw.fresh((n,), dtype)) @ x
    plain = [
        lambda: noise(n, n) + eye,
        lambda: jnp.diag(entries()),
        lambda: eye * entries(),
        lambda: draw.choice([jnp.tril, jnp.triu])(noise(n, n), draw.choice([0, 0, 1, -1])) + eye,
        lambda: jnp.diag(entries()) + band(draw.choice([1, 1, 2])) + band(-1),
        lambda: jnp.where(abs(jnp.arange(n)[:, None] - jnp.arange(n)) <= 1, noise(n, n), 0) - eye,
        lambda: gram(noise(n, n)) + draw.choice([eye, eye, eye * draw.argument(jnp.dtype(dtype).type(-1))]),
    ]
    sub, cut = lambda n: _matrix(draw, n, dtype, depth - 1), draw.choice([n // 2, n // 3])
    divisor = max(d for d in range(1, 9) if n % d == 0)
    composed = [
        lambda: sub(n).T,
        lambda: sub(n)[::-1],
        lambda: -sub(n) / 2,
        lambda: sub(n) @ sub(n),
        lambda: jnp.kron(sub(divisor), sub(n // divisor)),
        lambda: linalg.block_diag(sub(cut), sub(n - cut)),
        lambda: jnp.block([[sub(cut), noise(cut, n - cut)], [jnp.zeros((n - cut, cut), dtype), sub(n - cut)]]),
        lambda: inv(sub(n)),
    ]
    return draw.choice(plain[:3] if n < 3 else composed if depth and draw.chance(0.45) else plain)()


def structured_system(draw):
    n, dtype = draw.choice([2, 3, 6, 24, 48, 64, 64, 96, 96, 256]), draw.choice(["float32", "float32", "complex64"])
    a = _matrix(draw, n, dtype)
    side = lambda: draw.fresh((n, draw.choice([1, 3, 3, 300])), draw.choice([dtype, dtype, "float32"]))
    thin = lambda: draw.fresh((n, 2), dtype) @ draw.fresh((2, 70), dtype)
    flags = lambda: {"lower": draw.chance(0.5), "trans": draw.choice([0, 1, 2]), "unit_diagonal": draw.chance(0.3)}
    uses = [
        *[lambda: solve(a, side()), lambda: solve(a.T, side()[:, 0]), lambda: solve(a, thin()), lambda: slogdet(a)],
        *[lambda: inv(a), lambda: inv(a) @ side(), lambda: side().T @ inv(a).conj(), lambda: jnp.trace(inv(a))],
        *[lambda: inv(a)[draw.choice([0, -1])], lambda: jnp.diagonal(inv(a.T)), lambda: det(a[:3, :3])],
        lambda: linalg.solve_triangular(jnp.tril(a, -1) / n + jnp.triu(a, 1) / n + jnp.eye(n), side(), **flags()),
        lambda: linalg.solve_triangular(jnp.diag(2 + side()[:, 0] / 4), side(), **flags()),
        lambda: linalg.lu_solve(linalg.lu_factor(a), side().astype(dtype), draw.choice([0, 1, 2])),
        lambda: linalg.cho_solve(linalg.cho_factor(a @ a.conj().T, draw.chance(0.5)), side()),
        lambda: inv(cholesky(a @ a.conj().T)) @ side(),
        lambda: jax.vmap(solve, (None, 1))(a, side()),
        lambda: jax.grad(lambda a: slogdet(a)[1] + solve(a, a[0] + 1).real.sum())(a),
        lambda: lax.map(lambda b: inv(a) @ b, side().T[:5]),
    ]
    return draw.unshared([draw.choice(uses)() for _ in range(draw.choice([1, 1, 2]))])
