"""Chains of operations of which only a part is used, and products with selections in every spelling."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def _indices(draw, count, length):
    """Known or not, evenly spaced or not, in range or not, and in types that may wrap around."""
    dtype = draw.choice(["int32"] * 5 + ["int8", "uint8", "uint32"])
    steps, stride, first = jnp.arange(count, dtype=dtype), draw.choice([1, 1, 2, 9]), draw.choice([0, 0, 1, 3])
    listed = draw.rng.integers(-2, length + 2, count).astype(dtype)
    forms = [
        *[lambda: steps * stride + first, lambda: draw.argument(listed)] * 2,
        *[lambda: steps[::-1], lambda: steps - first, lambda: steps // 2, lambda: first - steps, lambda: steps * 0],
        *[lambda: listed, lambda: np.arange(count) + first, lambda: (steps * stride).astype("int8").astype("int32")],
    ]
    return draw.choice(forms)()


def _step(draw, x):
    """Takes a matrix, and gives one of about its size."""
    (m, n), axis = x.shape, draw.choice([0, 1])
    weights = lambda *shape: draw.fresh(shape, x.dtype) / shape[0]
    mode = draw.choice([None, "clip", "fill"])
    images = lambda: x.reshape(m, 1, n)
    steps = [
        *[lambda: jnp.tanh(x @ weights(n, 32)), lambda: jnp.sin(weights(48, m) @ x), lambda: x.T] * 2,
        *[lambda: x - x.mean(axis, keepdims=True), lambda: jax.nn.softmax(x, axis), lambda: jnp.flip(x, axis)],
        *[lambda: x.reshape(-1, 2 - n % 2).reshape(n, m), lambda: x.reshape(m // (2 - m % 2), -1)],
        *[lambda: jnp.tile(x, (2, 1)) if axis else jnp.repeat(x, 2, 0), lambda: jnp.roll(x, 3, axis)],
        *[lambda: jnp.sort(x, axis), lambda: lax.top_k(x, min(n, 8))[0], lambda: lax.cummax(x, axis)],
        *[lambda: jnp.pad(x, ((0, 0), (1, 3))[:: 1 - 2 * axis]), lambda: jnp.concatenate([x, -x], axis)],
        *[lambda: jnp.fft.fft(x, axis=axis).real / 8, lambda: jnp.tril(x, 2), lambda: x[1:] - x[:-1]],
        lambda: x + jnp.expand_dims(jnp.arange(x.shape[axis]) % 3, 1 - axis),
        lambda: x * jax.random.uniform(jax.random.key(1), x.shape, x.dtype),
        lambda: jnp.take(x, _indices(draw, 40, x.shape[axis]), axis, mode=mode or "clip", fill_value=1),
        lambda: jnp.take_along_axis(x, _indices(draw, m, n)[:, None], 1, mode="clip") * x,
        lambda: x.at[_indices(draw, 9, m)].add(weights(9, n), mode=mode),
        lambda: jnp.zeros_like(x).at[:, _indices(draw, n, n)].add(x, mode=mode),
        lambda: lax.dynamic_update_slice(x, -x[: m // 2], (draw.fresh((), "int32"), np.int32(0))),
        lambda: lax.conv(images(), weights(1, 1, 3), (1,), "SAME")[:, 0],
        lambda: lax.reduce_window(x, 0.0, lax.add, (1, 3)[:: 1 - 2 * axis], (1, 1), "SAME") / 3,
        lambda: lax.linalg.triangular_solve(weights(n, n) / 4, x, unit_diagonal=True),
        lambda: lax.scan(lambda c, row: (jnp.sin(c + row), c * row), x[0], x, reverse=bool(axis))[1],
        lambda: lax.cond(x[0, 0] > 0.25, lambda x: jnp.cumsum(x, axis) / 32, jnp.cos, x),
        lambda: jax.vmap(lambda row: lax.while_loop(lambda r: abs(r).sum() > 4.1, lambda r: r / 2, row))(jnp.tanh(x)),
    ]
    return draw.choice(steps)()


def part_of_a_chain(draw):
    x = jnp.tanh(draw.fresh((draw.choice([64, 96, 101]), 48)) @ draw.fresh((48, draw.choice([64, 75]))) / 8)
    for _ in range(draw.rng.integers(1, 4)):
        x = _step(draw, x)
    x = draw.choice([x, x.T])
    parts = [
        *[lambda: x[-1], lambda: x[2:6], lambda: x[1::16], lambda: x[:8, :8], lambda: x[draw.fresh((), "int32")]],
        lambda: x.at[_indices(draw, 3, len(x))].get(mode=draw.choice(["clip", "fill"])),
        lambda: x[_indices(draw, 3, len(x)), _indices(draw, 3, x.shape[1])],
        lambda: lax.dynamic_slice_in_dim(x, draw.fresh((), "int32") * 30, min(len(x), 4)),
        lambda: draw.choice([jnp.sum, jnp.max, jnp.var])(x, draw.choice([0, None])),
    ]
    return draw.unshared([draw.choice(parts)() for _ in range(draw.choice([1, 1, 2]))])


def _selector(draw, m, n, dtype):
    at, mode = lambda: _indices(draw, m, n), draw.choice([None, "clip", "drop"])
    values = lambda: draw.choice([lambda: jnp.ones(m, dtype), lambda: draw.fresh((m,), dtype)])()
    marks = lambda: at()[:, None] == _indices(draw, n, n)
    forms = [
        lambda: jax.nn.one_hot(at(), n, dtype=draw.choice([dtype, dtype, "bool", "int8", "bfloat16"])),
        lambda: jnp.eye(n, k=draw.choice([0, 0, 1]), dtype=dtype).at[at()].get(mode=mode),
        *[marks, lambda: jnp.where(marks(), values()[:, None], draw.choice([0, 0, 1]))],
        lambda: jnp.zeros((m, n), dtype).at[jnp.arange(m), at()].set(values(), mode=draw.choice([None, "drop"])),
        lambda: jnp.zeros((m, n), dtype).at[_indices(draw, m, m), at()].add(values(), mode=mode),
        lambda: lax.pad(jnp.diag(values()), np.zeros((), dtype), [(0, 0, 0), (1, n - m - 1, 0)]),
        lambda: np.eye(m, n, dtype=dtype) * draw.choice([1, 2, np.arange(n).astype(dtype)]),
        lambda: _selector(draw, m, n, dtype).astype(dtype) - _selector(draw, m, n, dtype).astype(dtype),
    ]
    return draw.choice(forms)()


def product_with_a_selector(draw):
    m, n, k = (draw.choice([24, 40, 40, 130, 300]) for _ in range(3))
    dtype = draw.choice(["float32", "float32", "float32", "float16", "complex64", "int32", "uint8"])
    selector, x = _selector(draw, m, n, dtype), lambda *shape: draw.fresh(shape, dtype)
    uses = [
        *[
            lambda: selector @ x(n, k),
            lambda: x(k, m) @ selector,
            lambda: (selector * x(m, n)).sum(draw.choice([0, 1])),
        ],
        *[lambda: selector.T @ _selector(draw, m, k, dtype) @ x(k), lambda: jnp.sum(selector * (x(m, 9) @ x(9, n)))],
        *[lambda: (selector @ x(n, k))[_indices(draw, 5, m)], lambda: jnp.trace(selector @ x(n, m), 1)],
    ]
    return draw.unshared(draw.choice(uses)())
