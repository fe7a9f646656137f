"""Inputs on which a tempting rewrite is wrong. Other optimizers have shipped most of these."""

import jax
import jax.numpy as jnp
import numpy as np
from case import Case
from jax import lax

F = np.float32


def _n(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape).astype(F)


def _i(seed, lo, hi, *shape, dtype=np.int32):
    return np.random.default_rng(seed).integers(lo, hi, shape).astype(dtype)


def _case(plain, tempting, *args, rtol=0.0, **options):
    """`tempting` is not run: it shows the rewrite that would be wrong."""
    return Case(plain, tuple(map(jnp.asarray, args)), rtol=rtol, options=options)


def zero_times_nonfinite():
    """Traps 0 * (A @ B) -> 0, which hides a NaN or inf."""
    a = _n(0, 384, 384)
    a[5, 7] = np.inf
    return _case(
        lambda a, b, c: c + 0.0 * (a @ b),
        lambda a, b, c: c,
        a,
        _n(1, 384, 384),
        _n(2, 384, 384),
        numerics="exact",
    )


def one_hot_matmul_inf():
    """Traps one_hot(i) @ T -> T[i]: an unselected inf gives 0*inf = NaN."""
    t = _n(0, 2000, 64)
    t[1999, 3] = -np.inf
    return _case(
        lambda i, t: jax.nn.one_hot(i, 2000, dtype=t.dtype) @ t,
        lambda i, t: t[i],
        _i(1, 0, 1999, 512),
        t,
        rtol=1e-6,
        numerics="exact",
    )


def signed_zero_cse():
    """Traps CSE that keys literals by ==, merging 0.0 with -0.0."""

    def f(z):
        return lambda x, w: (
            jnp.arctan2(jnp.where(x > 0, x, 0.0), -1.0) @ w,
            jnp.arctan2(jnp.where(x > 0, x, z), -1.0) @ w,
        )

    return _case(f(-0.0), f(0.0), _n(0, 256, 256), _n(1, 256, 256), rtol=1e-4)


def fft_conv_nan():
    """Traps convolution -> FFT: one NaN must stay local."""
    from jax.scipy.signal import fftconvolve

    x = _n(0, 16_000)
    x[4000] = np.nan
    return _case(
        lambda x, h: jnp.convolve(x, h, "valid"),
        lambda x, h: fftconvolve(x, h, "valid"),
        x,
        _n(1, 513),
        rtol=1e-4,
    )


def factor_exp_of_difference():
    """Traps exp(a_i - b_j) @ v -> exp(a) * (exp(-b) @ v): each factor leaves float range."""
    return _case(
        lambda a, b, v: jnp.exp(a[:, None] - b) @ v,
        lambda a, b, v: jnp.exp(a) * (jnp.exp(-b) @ v),
        _n(0, 1000) + 120,
        _n(1, 1000) + 120,
        _n(2, 1000),
        rtol=1e-4,
    )


def scale_into_half_matmul():
    """Traps (x @ W) * s -> (x * s) @ W: the smaller operand overflows float16."""
    return _case(
        lambda x, w: (x @ w) * 32,
        lambda x, w: (x * 32) @ w,
        (_n(0, 128, 64) * 3000).astype(np.float16),
        (_n(1, 64, 2048) / 1000).astype(np.float16),
        rtol=4e-3,
    )


def reassociate_after_cancel():
    """Traps (A - B) @ C @ v -> A @ (C @ v) - B @ (C @ v) for A close to B."""
    a = _n(0, 384, 384) * 1000
    return _case(
        lambda a, b, c, v: (a - b) @ c @ v,
        lambda a, b, c, v: a @ (c @ v) - b @ (c @ v),
        a,
        a + _n(1, 384, 384) / 100,
        _n(2, 384, 384),
        _n(3, 384),
        rtol=1e-4,
    )


def sqdist_far_from_origin():
    """Traps |a-b|^2 -> |a|^2 + |b|^2 - 2ab for a cluster far from zero."""
    return _case(
        lambda a, b: ((a[:, None] - b) ** 2).sum(-1),
        lambda a, b: (a * a).sum(1)[:, None] + (b * b).sum(1) - 2 * a @ b.T,
        _n(0, 384, 64) + 3000,
        _n(1, 384, 64) + 3000,
        rtol=1e-4,
    )


def argmax_through_saturation():
    """Traps argmax(f(x)) -> argmax(x) for monotone f: float sigmoid saturates into ties."""
    x = _n(0, 256, 2048)
    x[:, 10] = 40
    x[:, 900] = 50
    return _case(lambda x: jax.nn.sigmoid(x).argmax(1), lambda x: x.argmax(1), x)


def reversed_argsort_ties():
    """Traps argsort(x)[::-1][:k] -> top_k: ties come in the opposite order."""
    return _case(
        lambda x: jnp.argsort(x)[::-1][:10], lambda x: lax.top_k(x, 10)[1], _i(0, 0, 50, 50_000).astype(F)
    )


def top_k_nan_and_zero_order():
    """Traps argsort(x)[:k] -> top_k(-x): sort puts either-sign NaN last and ties +-0, top_k does not."""
    x = abs(_n(0, 50_000)) + 1
    x[[3, 9]] = 0.0, -0.0
    x[20] = np.nan
    x[30] = np.copysign(np.nan, -1)
    return _case(lambda x: jnp.argsort(x)[:6], lambda x: lax.top_k(-x, 6)[1], x)


def read_back_duplicate_indices():
    """Traps x.at[i].set(x[i] + y) -> x.at[i].add(y) when i repeats."""
    return _case(
        lambda x, i, y: x.at[i].set(x[i] + y),
        lambda x, i, y: x.at[i].add(y),
        _n(0, 4000, 64),
        _i(1, 0, 4000, 4000),
        _n(2, 64),
        rtol=1e-6,
    )


def one_hot_out_of_range():
    """Traps one_hot(i) @ T -> T[i]: -1 and n select nothing, indexing wraps and clamps."""
    i = _i(0, 0, 2000, 512)
    i[:2] = -1, 2000
    return _case(
        lambda i, t: jax.nn.one_hot(i, 2000, dtype=t.dtype) @ t,
        lambda i, t: t[i],
        i,
        _n(1, 2000, 64),
        rtol=1e-6,
    )


def nested_slice_clamp():
    """Traps merging two dynamic slices by adding starts; each clamps alone."""
    rows = lambda a, i, n: lax.dynamic_slice_in_dim(a, i, n)
    return _case(
        lambda x, w, i, j: rows(rows(x, i, 1024) @ w, j, 4),
        lambda x, w, i, j: rows(x, i + j, 4) @ w,
        _n(0, 2048, 256),
        _n(1, 256, 256),
        np.int32(1500),
        np.int32(10),
        rtol=1e-5,
    )


def zero_pad_into_max_pool():
    """Traps folding a zero pad into max-pool's own (-inf) padding."""
    pool = lambda x, p: lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3), (1, 2, 2), p)
    p = ((0, 0), (1, 1), (1, 1))
    return _case(lambda x: pool(jnp.pad(x, p), "VALID"), lambda x: pool(x, p), -abs(_n(0, 32, 128, 128)))


def empty_broadcast_sum():
    """Traps sum(broadcast(y, n)) -> n * y at n = 0 with an inf in y."""
    a = _n(0, 384, 384)
    a[0, 0] = np.inf
    return _case(
        lambda a, e: jnp.broadcast_to(a @ a, e.shape + a.shape).sum(0),
        lambda a, e: e.size * (a @ a),
        a,
        _n(1, 0),
        rtol=1e-6,
    )


def softmax_over_queries():
    """Traps attention chunked by query rows when softmax runs over the queries."""
    f = lambda q, k, v: jax.nn.softmax(q @ k.T / 6, 0) @ v
    return _case(
        f,
        lambda q, k, v: jnp.concatenate([f(c, k, v) for c in jnp.split(q, 4)]),
        _n(0, 1024, 32),
        _n(1, 1024, 32),
        _n(2, 1024, 32),
        rtol=1e-4,
    )


def cholesky_of_gram():
    """Traps cholesky(L @ L.T) -> L: needs a positive diagonal too."""
    d = np.where(np.arange(96) % 2, 4, -4).astype(F)
    return _case(
        lambda m: jnp.linalg.cholesky(jnp.tril(m) @ jnp.tril(m).T),
        jnp.tril,
        _n(0, 96, 96) / 16 + np.diag(d),
        rtol=1e-4,
    )


def lossy_cast_round_trip():
    """Traps dropping a float -> int -> float cast between two matmuls."""
    return _case(
        lambda a, b, v: (a @ b).astype(jnp.int32).astype(a.dtype) @ v,
        lambda a, b, v: a @ (b @ v),
        _i(0, -8, 9, 512, 64).astype(F) / 8,
        _i(1, -8, 9, 64, 512).astype(F) / 8,
        _n(2, 512),
        rtol=1e-4,
    )


def int_matmul_via_float():
    """Traps int32 matmul -> float32 GEMM beyond 2**24."""
    return _case(
        jnp.matmul,
        lambda a, b: (a.astype(F) @ b.astype(F)).astype(jnp.int32),
        _i(0, 0, 2000, 256, 256),
        _i(1, 0, 2000, 256, 256),
    )


def zero_trip_loop():
    """Traps replacing a loop-invariant carry by its value when the loop may not run."""
    return _case(
        lambda a, n: lax.fori_loop(0, n, lambda _, c: a @ a, a),
        lambda a, n: a @ a,
        _n(0, 512, 512),
        np.int32(0),
    )


def old_value_outlives_update():
    """Traps updating in place while a view of the old value is still to be read."""

    def f(alias):
        def g(x, r):
            y = x.at[3].set(r)
            return y, (y if alias else x).T @ y[:, 0]

        return g

    return _case(f(False), f(True), _n(0, 1024, 1024), _n(1, 1024), rtol=1e-5)


def two_stateful_draws():
    """Traps CSE of two identical stateful random ops; the result is True if they differ."""
    draw = lambda lo: lax.rng_uniform(lo, lo + 1, (200_000,))
    return _case(
        lambda lo: (draw(lo) != draw(lo)).mean() > 0.5,
        lambda lo: (lambda u: (u != u).mean() > 0.5)(draw(lo)),
        F(0),
    )


def custom_vjp_survives():
    """Traps inlining custom_vjp."""

    @jax.custom_vjp
    def clip_back(x):
        return x

    clip_back.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -0.1, 0.1),))
    loss = lambda mid: lambda a, b, v: (mid(a @ b) @ v).sum()
    return _case(
        jax.grad(loss(clip_back)),
        jax.grad(loss(lambda x: x)),
        _n(0, 384, 384),
        _n(1, 384, 384),
        _n(2, 384),
        rtol=1e-4,
    )


def layout_flip_meets_xla_bug():
    """Traps the VALID rewrite P @ R.T -> (R @ P.T).T before a sum of squares: jax 0.10.2 miscompiles it."""
    return _case(
        lambda p, r: ((p @ r.T) ** 2).sum(1),
        lambda p, r: ((r @ p.T) ** 2).sum(0),
        _n(0, 40_001, 3),
        _n(1, 3, 3),
        rtol=1e-4,
    )
