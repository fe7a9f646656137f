"""More Python loops that tracing unrolls: integrators, layer lists, nests, static indices, random keys."""

import jax
import jax.numpy as jnp
from case import Case, normal, weights


def _rk4(slope, t, y, dt):
    a = slope(t, y)
    b = slope(t + dt / 2, y + dt / 2 * a)
    c = slope(t + dt / 2, y + dt / 2 * b)
    d = slope(t + dt, y + dt * c)
    return y + dt / 6 * (a + 2 * b + 2 * c + d)


def forced_lorenz_trajectory():
    def slope(t, state):
        x, y, z = state
        return jnp.array([10 * (y - x) + jnp.sin(t), x * (28 - z) - y, x * y - 8 / 3 * z])

    def plain(state):
        path = [state]
        for i in range(40):
            path.append(_rk4(slope, i * 0.01, path[-1], 0.01))
        return jnp.array(path)

    return Case(plain, (normal(3),))


def neural_ode_gradient():
    def plain(params, y):
        for i in range(20):
            y = _rk4(lambda t, y: jnp.tanh(y @ params[0] + t) @ params[1], i * 0.05, y, 0.05)
        return jnp.mean(y**2)

    return Case(jax.grad(plain), ([weights(16, 64), weights(64, 16, seed=1)], normal(32, 16)))


def residual_mlp_gradient():
    def plain(layers, x):
        for w, b in layers:
            x = x + 0.1 * jax.nn.relu(jax.nn.standardize(x) @ w + b)
        return jnp.mean(x**2)

    layers = [(weights(64, 64, seed=s), normal(64, seed=s)) for s in range(48)]
    return Case(jax.value_and_grad(plain), (layers, normal(128, 64)))


def pairwise_table():
    def plain(a, b):
        rows = [[jnp.exp(-jnp.sum((a[i] - b[j]) ** 2) / 32) for j in range(16)] for i in range(20)]
        return jnp.array(rows)

    return Case(plain, (normal(20, 32), normal(16, 32, seed=1)))


def sweeps_over_layers():
    def plain(ws, x):
        for sweep in range(12):
            for w in ws:
                x = jnp.tanh(x @ w)
            x = x / jnp.linalg.norm(x, axis=1, keepdims=True) * (1 + sweep)
        return x

    return Case(plain, ([weights(32, 32, seed=s) for s in range(16)], normal(16, 32)))


def tridiagonal_solve():
    def plain(lower, diagonal, upper, b):
        n, diagonal = len(b), 4 + jnp.abs(diagonal)
        for i in range(1, n):
            factor = lower[i] / diagonal[i - 1]
            diagonal = diagonal.at[i].add(-factor * upper[i - 1])
            b = b.at[i].add(-factor * b[i - 1])
        x = jnp.zeros_like(b).at[-1].set(b[-1] / diagonal[-1])
        for i in reversed(range(n - 1)):
            x = x.at[i].set((b[i] - upper[i] * x[i + 1]) / diagonal[i])
        return x

    return Case(plain, tuple(normal(48, seed=s) for s in range(4)))


def kalman_filter():
    def plain(a, h, observations):
        mean, covariance, means = jnp.zeros(6), jnp.eye(6), []
        for y in observations:
            mean, covariance = a @ mean, a @ covariance @ a.T + 0.1 * jnp.eye(6)
            gain = jnp.linalg.solve(h @ covariance @ h.T + jnp.eye(3), h @ covariance).T
            mean, covariance = mean + gain @ (y - h @ mean), covariance - gain @ h @ covariance
            means.append(mean)
        return jnp.stack(means), covariance

    return Case(plain, (0.5 * weights(6, 6), weights(3, 6, seed=1), normal(50, 3)))


def langevin_sampler():
    def plain(key, x):
        for _ in range(30):
            key, use = jax.random.split(key)
            force = jax.grad(lambda x: -jnp.sum((x**2 - 1) ** 2))(x)
            x = x + 0.01 * force + 0.1 * jax.random.normal(use, x.shape)
        return x

    return Case(plain, (jax.random.key(0), normal(256)))


def adam_steps():
    def plain(w, x, y):
        first, second, losses = jnp.zeros_like(w), jnp.zeros_like(w), []
        for step in range(1, 61):
            loss, slope = jax.value_and_grad(lambda w: jnp.mean((jnp.tanh(x @ w) - y) ** 2))(w)
            first, second = 0.9 * first + 0.1 * slope, 0.99 * second + 0.01 * slope**2
            w = w - 0.01 * first / (1 - 0.9**step) / (jnp.sqrt(second / (1 - 0.99**step)) + 1e-4)
            losses.append(loss)
        return w, jnp.array(losses)

    return Case(plain, (weights(32, 8), normal(128, 32), normal(128, 8, seed=1)))


def sliding_window_gradient():
    def plain(w, signal):
        errors = [signal[i + 16] - jnp.tanh(signal[i : i + 16] @ w) for i in range(120)]
        return jnp.mean(jnp.stack(errors) ** 2)

    return Case(jax.grad(plain, (0, 1)), (normal(16) / 4, normal(136, seed=1)))
