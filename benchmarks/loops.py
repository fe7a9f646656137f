"""Work that belongs outside its loop or branch."""

import jax
import jax.numpy as jnp
from case import Case, normal, weights
from jax import lax

_NHWC = ("NHWC", "HWIO", "NHWC")


def recurrent_network_gradient():
    def plain(params, xs):
        w, u = params
        return lax.scan(lambda h, x: (jnp.tanh(x @ w + h @ u), None), jnp.zeros((4, 64)), xs)[0].sum()

    def expert(params, xs):
        w, u = params
        return lax.scan(lambda h, x: (jnp.tanh(x + h @ u), None), jnp.zeros((4, 64)), xs @ w)[0].sum()

    return Case(
        jax.grad(plain), ((weights(1024, 64), weights(64, 64)), normal(256, 4, 1024)), jax.grad(expert)
    )


def convolution_gradient_in_scan():
    def gradient(unroll):
        def loss(ws, x):
            def layer(x, w):
                return jnp.tanh(lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=_NHWC)), None

            return lax.scan(layer, x, ws, unroll=unroll)[0].sum()

        return jax.grad(loss)

    return Case(gradient(1), (normal(4, 3, 3, 16, 16, scale=0.08), normal(4, 24, 24, 16)), gradient(True))


def noise_inside_scan():
    """drawing noise inside a scan -> the same draws, vmapped before the loop."""
    draw = lambda k: jax.random.normal(k, (8,), jnp.float32)
    move = lambda x, e: (x - 0.01 * x**3 + 0.1 * e,) * 2

    def plain(x, keys):
        return lax.scan(lambda x, k: move(x, draw(k)), x, keys)[1]

    def expert(x, keys):
        return lax.scan(move, x, jax.vmap(draw)(keys))[1]

    return Case(
        plain=plain,
        expert=expert,
        args=(normal(8), jax.random.split(jax.random.PRNGKey(0), 10_000)),
        rtol=1e-4,
    )


def vmap_cond_shared_weights():
    """vmap of cond copies the shared weights once per example -> compute both sides, then where."""

    def plain(xs, wa, wb):
        return jax.vmap(lambda x: lax.cond(x[0] > 0, lambda: x @ wa, lambda: x @ wb))(xs)

    def expert(xs, wa, wb):
        return jnp.where(xs[:, :1] > 0, xs @ wa, xs @ wb)

    return Case(
        plain=plain,
        expert=expert,
        args=(normal(256, 192), normal(192, 192, seed=1), normal(192, 192, seed=2)),
        rtol=1e-5,
    )


def many_scalar_carries():
    """grad through a scan with many scalar carry leaves -> stack them in one vector."""
    upd = lambda s, k, u: s + 0.05 * (jnp.tanh(k * u) - s * s * s)

    def plain(k, us):
        def loss(k):
            ks = list(k)
            return sum(
                lax.scan(
                    lambda ss, u: ([upd(s, g, u) for s, g in zip(ss, ks, strict=False)], None),
                    [jnp.float32(0)] * len(ks),
                    us,
                )[0]
            )

        return jax.grad(loss)(k)

    def expert(k, us):
        return jax.grad(
            lambda k: lax.scan(lambda s, u: (upd(s, k, u), None), jnp.zeros_like(k), us)[0].sum()
        )(k)

    return Case(plain=plain, expert=expert, args=(normal(32), normal(4000, seed=1)), rtol=1e-4)
