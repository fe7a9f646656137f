"""Structured matrices that are applied, reduced, fitted and compared."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.nn import one_hot

from pieces.contractions import _divisor, _matmul

_LONG, _THIN = (96, 128, 192, 256), (1, 2, 4, 8)


def _places(draw, count, length):
    return draw.argument(draw.rng.integers(0, length, count, np.int32))


def _bands(draw, n):
    """Differences and stencils, with their diagonals in any order."""
    weights = draw.choice([{0: -1, 1: 1}, {-1: 1, 0: -2, 1: 1}, {-1: -0.5, 1: 0.5}, {-1: 0.25, 0: 0.5, 1: 0.25}])
    bands = [weights[k] * jnp.eye(n, k=k) for k in map(int, draw.rng.permutation(list(weights)))]
    spellings = [
        lambda: sum(bands[1:], bands[0]),
        lambda: sum(bands[1:], bands[0]) * draw.fresh(()),
        lambda: jnp.eye(n) + draw.choice([0.1, draw.fresh(())]) * sum(bands[1:], bands[0]),
        lambda: jnp.asarray(sum(weight * np.eye(n, k=k, dtype=np.float32) for k, weight in weights.items())),
        lambda: jnp.roll(jnp.eye(n), 1, 1) + jnp.roll(jnp.eye(n), -1, 1) - 2 * jnp.eye(n),
        lambda: jnp.diff(jnp.eye(n + 2), 2, 0)[:, 1:-1],
        lambda: jnp.diag(draw.fresh((n - 1,)), 1) - jnp.diag(draw.array((n,))),
    ]
    return draw.choice(spellings)()


def _matrix(draw, m, n, depth):
    if depth <= 0:
        return draw.array((m, n))
    sub = lambda m, n: _matrix(draw, m, n, depth - draw.choice([1, 2]))
    vector, k, r = lambda n: draw.array((n,)), draw.choice([m, n]), draw.choice(_THIN)
    p, q = _divisor(draw, m), _divisor(draw, n)
    thin = lambda: _matmul(draw, draw.fresh((m, r)), draw.fresh((r, n)))
    add, gram = draw.choice([jnp.add, jnp.subtract]), lambda x: x @ x.T
    spellings = [
        *[lambda: sub(m, k) @ sub(k, n), thin] * 2,
        lambda: jnp.outer(vector(m), vector(n)),
        lambda: add(sub(m, n), thin()),
        lambda: add(sub(m, n), sub(m, n)),
        lambda: add(x := thin(), draw.near(x)),
        lambda: add(thin(), thin()),
        lambda: sub(m, n) * sub(m, n),
        lambda: sub(m, n) * draw.fresh(draw.choice([(), (n,), (m, 1)])),
        lambda: sub(m, n) / draw.fresh(draw.choice([(), (n,), (m, 1)])),
        lambda: (x := sub(m, n)) - x.mean(draw.choice([0, 1]), keepdims=True),
        lambda: add((x := sub(m, n)) * vector(n), x * vector(n)),
        lambda: sub(n, m).T,
        lambda: jnp.kron(sub(p, q), sub(m // p, n // q)),
        lambda: one_hot(_places(draw, m, n), n),
        lambda: one_hot(_places(draw, n, m), m).T,
        lambda: one_hot(_places(draw, m, n), n) - draw.choice([1, 0.99]) * one_hot(_places(draw, m, n), n),
        lambda: sub(k, n)[_places(draw, m, k)],
        lambda: jax.ops.segment_sum(sub(k, n), _places(draw, k, m), m),
        lambda: jnp.tril(draw.choice([thin, lambda: jnp.ones((m, n))])()),
        lambda: jnp.where(vector(n) > 0, sub(m, n), 0),
        lambda: jnp.cumsum(sub(m, n), draw.choice([0, 1])),
        lambda: jnp.diff(sub(m + 1, n), axis=0),
        lambda: jnp.concatenate([sub(m, n // 2), jnp.tile(vector(n - n // 2), (m, 1))], 1) if n > 1 else thin(),
    ]
    square = [
        *[lambda: _bands(draw, n)] * 3,
        lambda: jnp.diag(vector(n)),
        lambda: gram(sub(n, r)),
        lambda: gram(draw.fresh((n, r))) - gram(draw.fresh((n, r))),
        lambda: add(jnp.eye(n) * draw.choice([1, vector(n)]), gram(sub(n, r))),
        lambda: jnp.eye(n) - 2 * jnp.outer(v := vector(n), v) / (v @ v),
        lambda: jnp.eye(n) - jnp.ones((n, n)) / n,
        lambda: jnp.diag((a := sub(n, n)).sum(1)) - a,
        lambda: add(jnp.kron(sub(p, p), jnp.eye(n // p)), jnp.kron(jnp.eye(p), sub(n // p, n // p))),
        lambda: add(a := sub(n, n), a.T),
        lambda: jnp.eye(n) + (a := sub(n, n)) + a @ a / 2,
    ]
    return draw.choice(spellings + square * 2 * (m == n))()


def _square(draw):
    n = draw.choice(_LONG)
    return _matrix(draw, n, n, draw.choice([1, 1, 2, 2, 3]))


def applied(draw):
    a = _square(draw)
    x = draw.fresh((len(a), *draw.choice([(), (), (3,), (16,)])))
    forms = [
        *[lambda: a @ x, lambda: x.T @ a] * 2,
        lambda: x.T @ a @ x,
        lambda: a.T @ a @ x,
        lambda: a @ x - draw.near(a @ x),
        lambda: a @ draw.fresh((len(a), 64)) @ draw.fresh((64,)),
        lambda: x.T @ (a @ draw.fresh(a.shape)),
    ]
    return draw.choice(forms)()


def reduced(draw):
    a = _square(draw)
    forms = [
        *[jnp.trace, jnp.diagonal, jnp.sum, lambda a: a.mean(0), lambda a: a.sum(1), lambda a: a[-3:]],
        lambda a: jnp.sqrt(jnp.trace(a.T @ a)),
        lambda a: (a * a).sum(draw.choice([None, 1])),
        lambda a: (a * draw.array(a.shape)).sum(),
        lambda a: a[_places(draw, 32, len(a)), _places(draw, 32, len(a))],
        lambda a: jnp.diagonal(a)[1:] - jnp.diagonal(a, 1),
    ]
    return draw.choice(forms)(a)


def fitted(draw):
    n, d, r = draw.choice([256, 1024]), draw.choice([16, 64]), draw.choice(_THIN)
    x, w, a, b = (draw.fresh(shape) for shape in [(n, d), (d, 64), (d, r), (r, 64)])
    models = [lambda w: x @ w, lambda w: x @ (w + a @ b), lambda w: (x @ a) @ (b * w[0]), lambda w: x @ w + b[0]]
    model = draw.choice(models)
    y = draw.near(model(w))
    loss = lambda w: ((model(w) - y) ** 2).mean()
    forms = [jax.grad(loss), jax.value_and_grad(loss), lambda w: (model(w) - y).mean(0), lambda w: (y - model(w)) @ b.T]
    return draw.choice(forms)(w)


def compared(draw):
    """Entries meet themselves, by another way of picking them."""
    n = draw.choice([128, 256])
    s = draw.choice([lambda: draw.fresh((n, 32)) @ draw.fresh((n, 32)).T, lambda: _matrix(draw, n, n, 2)])()
    s = draw.choice([jnp.asarray, jnp.asarray, jnp.tanh, lambda s: s / 8])(s)
    i, j, first = _places(draw, 8, n), _places(draw, 8, n), np.arange(8)
    pairs = [
        lambda: (s[i], s[i, j]),
        lambda: (s[:8], jnp.diagonal(s)[:8]),
        lambda: (s[:8], s[first, j]),
        lambda: (s[:, i].T, s[j, i]),
        lambda: (s[i], (s[i] * one_hot(j, n)).sum(1)),
        lambda: (one_hot(i, n) @ s, s[i, j]),
        lambda: (s[i], s[:, 5][i]),
        lambda: (s[i], s.max(1)[i]),
        lambda: (s, jnp.diagonal(s)),
    ]
    rows, own = draw.choice(pairs)()
    forms = [jnp.greater_equal, jnp.equal, lambda x, y: (x > y).sum(1), lambda x, y: (jnp.maximum(x - y, 0) > 0).sum(1)]
    return draw.choice(forms)(rows, own[:, None])


def iterated(draw):
    a = _square(draw)
    start, length = draw.fresh((len(a),)), draw.choice([2, 4, 12])
    target = draw.near(a @ start)
    steps = [lambda x: a @ x / 16, lambda x: x - 1e-4 * (a @ x - target), lambda x: (y := a @ x) / abs(y).max()]
    step = draw.choice(steps)
    if draw.chance(0.3):
        return lax.while_loop(lambda c: c[0] < length, lambda c: (c[0] + 1, step(c[1])), (0, start))[1]
    return lax.scan(lambda x, _: (step(x), None), start, length=length)[0] - draw.choice([0, start])


def long_sums(draw):
    count, classes = draw.choice([600, 4096, 16384]), draw.choice([4, 32, 300, 2000])
    classes = min(classes, 2**21 // count)
    i, x = _places(draw, count, classes), draw.fresh((count, draw.choice([1, 4])))
    table = lambda: draw.fresh((classes, x.shape[1]))
    forms = [
        lambda: one_hot(i, classes).T @ x,
        lambda: table() + one_hot(i, classes).T @ x,
        lambda: one_hot(i, classes).T @ x / jnp.maximum(one_hot(i, classes).sum(0), 1)[:, None],
        lambda: jax.ops.segment_sum(x @ draw.fresh((x.shape[1], 32)), i, classes),
        lambda: jax.ops.segment_sum(x, i, classes).sum(0),
        lambda: jax.grad(lambda t: ((one_hot(i, classes) @ t - x) ** 2).mean())(table()),
        lambda: (t := table()) - 1e-3 * jax.grad(lambda t: (t[i] * x).mean())(t) - t,
        lambda: (x @ draw.fresh((x.shape[1], 64))).mean(0),
    ]
    return draw.choice(forms)()


def linear_systems(draw):
    n, r = draw.choice([24, 48, 64]), draw.choice(_THIN)
    matrices = [
        lambda: draw.fresh((n, n)),
        lambda: (x := draw.fresh((2 * n, n))).T @ x,
        lambda: jnp.kron(draw.fresh((8, 8)), draw.fresh((n // 8, n // 8))),
        lambda: jnp.diag(draw.fresh((n,))),
        lambda: jnp.diag(draw.fresh((n,))) + (u := draw.fresh((n, r))) @ u.T,
        lambda: jax.scipy.linalg.block_diag(draw.fresh((8, 8)), draw.fresh((n - 8, n - 8))),
        lambda: jnp.tril(draw.fresh((n, n))) + 8 * jnp.eye(n),
        lambda: 3 * jnp.eye(n) - _bands(draw, n),
    ]
    a, inv, solve = draw.choice(matrices)(), jnp.linalg.inv, jnp.linalg.solve
    side = lambda: draw.near(a @ draw.fresh((n, *draw.choice([(), (3,), (200,)]))))
    forms = [
        *[lambda: inv(a) @ side(), lambda: solve(a, side())] * 2,
        lambda: side().T @ inv(a),
        lambda: inv(a) @ draw.fresh((n, 200)) @ draw.fresh((200,)),
        lambda: solve(a, draw.fresh((n, r)) @ draw.fresh((r, 200))),
        lambda: jnp.linalg.slogdet(a)[1],
        lambda: jnp.diagonal(inv(a)),
    ]
    return draw.choice(forms)()
