"""Programs of `x: f32[n, 4]` and `w: f32[4, 4]` that work for every `n`, and a check of their results."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def scaled_gradient(size, x):
    return jnp.sin(x)


scaled_gradient.defvjp(lambda size, x: (jnp.sin(x), x), lambda size, x, g: (g * x / size,))


def indices(x):
    """Integers on both sides of the bounds."""
    return (x[:, 0] * 6).astype(int)


def attention(x, w):
    n = x.shape[0]
    q = (x @ w).reshape(n, 2, 2)
    scores = jnp.where(jnp.tril(jnp.ones((n, n), bool)), jnp.einsum("qhd,khd->hqk", q, q), -jnp.inf)
    return jnp.einsum("hqk,khd->qhd", jax.nn.softmax(scores), q).reshape(n, 4)


def recurrence(x, w, reverse):
    return lax.scan(lambda h, row: (jnp.tanh(h @ w + row),) * 2, w[0], x, reverse=reverse)


def convolve(x, w, stride=1, padding="SAME", **dilation):
    kernel = jnp.stack([w, w.T, w * w])
    numbers = ("NWC", "WIO", "NWC")
    return lax.conv_general_dilated(x[None], kernel, (stride,), padding, dimension_numbers=numbers, **dilation)


def halvings(value):
    return lax.while_loop(lambda c: c[0] > 0.1, lambda c: (c[0] / 2, c[1] + 1), (value, 0))[1]


DIFFERENTIABLE = {
    "reductions": lambda x, w: (x.sum(), (-abs(x)).max(0), abs(x).min()),
    "statistics": lambda x, w: (x.mean(0), x.var(0), x.std(), x / x.shape[0]),
    "nans_in_padding": lambda x, w: (jnp.log(jnp.square(x @ w)).sum(0), (1 / x).T @ (x / x)),
    "softmax": lambda x, w: (jax.nn.softmax(x, 0), jax.nn.logsumexp(x), jax.nn.relu(x @ w)),
    "attention": attention,
    "running": lambda x, w: (x.cumsum(0), lax.cumsum(x, reverse=True)),
    "sort": lambda x, w: (jnp.sort(x, 0), jnp.sort(x, 1), jnp.sort(x, 0, descending=True)),
    "reverse": lambda x, w: (x[::-1], jnp.flip(x), jnp.roll(x, 1, 0)),
    "join": lambda x, w: (jnp.concatenate([x, w, x[1:], x]), jnp.hstack([x, x]), jnp.stack([x, x], 1)),
    "split": lambda x, w: lax.split(jnp.concatenate([w, x, x]), (x.shape[0], 4, x.shape[0])),
    "slices": lambda x, w: (x[1:] - x[:-1], x[-1], x[0], x[::2], x[:3], x[-2:], x[1:].sum(0)),
    "pad": lambda x, w: (jnp.pad(x, 2, constant_values=3), lax.pad(x, 1.0, [(x.shape[0], -1, 1), (0, 0, 0)])),
    "reshape": lambda x, w: (x.T.reshape(-1), x.reshape(2, -1, 2), (x @ x.T).ravel(), x.reshape(4, -1)),
    "tile": lambda x, w: (jnp.tile(x, (3, 2)), jnp.repeat(x, 2, 0)),
    "gather": lambda x, w: (x[indices(x)], w[indices(x)], x.at[indices(x)].get(mode="fill", fill_value=7)),
    "scatter": lambda x, w: (w.at[indices(x)].add(x), x.at[indices(w)].add(w, mode="clip"), x.at[1:].set(2)),
    "windows_at_indices": lambda x, w: (
        lax.dynamic_slice_in_dim(x, indices(w)[0] + 5, 1),
        lax.dynamic_update_slice_in_dim(jnp.concatenate([x, w]), 2 * x, abs(indices(w)[1]), 0),
        x.at[-1].mul(w[0]),
    ),
    "diagonal": lambda x, w: (jnp.diagonal(x @ x.T), jnp.trace(x @ x.T), jnp.diag(x[:, 0])),
    "scan": lambda x, w: (recurrence(x, w, False), recurrence(x, w, True)),
    "loop_over_other_axis": lambda x, w: lax.scan(lambda c, r: (c - c.mean(0) * r, c.sum()), x, w),
    "cond": lambda x, w: lax.cond(x.sum() > 0, lambda: x.mean(0), lambda: x.max(0)),
    "convolution": lambda x, w: (convolve(x, w), convolve(x, w, 1, [(2, 2)], lhs_dilation=(2,))),
    "pooling": lambda x, w: (
        lax.reduce_window(-abs(x), -jnp.inf, lax.max, (3, 1), (1, 1), "SAME"),
        lax.reduce_window(x, 0.0, lax.add, (3, 1), (2, 1), "SAME"),
    ),
    "batched_solve": lambda x, w: jnp.linalg.solve(w + 9 * jnp.eye(4) + x[:, None], x[..., None]),
    "custom_vjp": lambda x, w: jax.checkpoint(lambda: scaled_gradient(x.shape[0], x @ w))(),
}

OTHERS = {
    "products": lambda x, w: (x.prod(0), lax.cumprod(x, reverse=True), lax.cumlogsumexp(x, reverse=True)),
    "strided_convolution": lambda x, w: convolve(x, w, 2),
    "positions": lambda x, w: ((-abs(x)).argmax(0), abs(x).argmin(), jnp.argsort(x, 0), (x != 0).all(), (x == 0).any()),
    "sort_with_nans": lambda x, w: (jnp.sort(jnp.log(x), 0), jnp.argsort(jnp.log(x), 0), jnp.sort(indices(x))),
    "top_k": lambda x, w: (lax.top_k(-abs(x).T, 1), lax.top_k(-jnp.nan * jnp.ones_like(x[:, 0]), 1)[1]),
    "segments": lambda x, w: (jax.ops.segment_max(x, indices(x), 3), jnp.bincount(indices(x), length=4)),
    "lanes": lambda x, w: jax.vmap(halvings)(1 / abs(x[:, 0])),
    "trip_count": lambda x, w: lax.fori_loop(0, x.shape[0], lambda i, total: total * 0.5 + x[i], w[0]),
    "weak_types": lambda x, w: (jnp.full(x.shape, 2.0)[::-1], x.shape[0], jnp.arange(x.shape[0])),
    "fft_across": lambda x, w: jnp.fft.fft(x, axis=1),
    "key_for_each_row": lambda x, w: jax.vmap(lambda i: jax.random.normal(jax.random.key(i), (2,)))(indices(x)),
}

PROGRAMS = DIFFERENTIABLE | OTHERS


def arguments(n):
    random = np.random.default_rng(n)
    return tuple(jnp.asarray(random.normal(size=shape).astype(np.float32)) for shape in ((n, 4), (4, 4)))


def gradient(program):
    loss = lambda x, w: sum(jnp.sin(leaf).sum() for leaf in jax.tree.leaves(program(x, w)))
    return jax.grad(loss, (0, 1))


def assert_same(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for got, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert jax.typeof(got) == jax.typeof(wanted)
        np.testing.assert_allclose(got, wanted, rtol=2e-3, atol=2e-4)
