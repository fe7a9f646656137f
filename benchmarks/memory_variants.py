"""More programs under a `memory_limit`: other spellings, awkward sizes, and dependences across rows.

They have no tuned version, so they are compared with `jax.jit` alone.
"""

import jax
import jax.numpy as jnp
from case import MIB, Case, integers, normal, weights
from jax import lax
from jax.nn import log_softmax, logsumexp, softmax


def _limited(mebibytes, plain, *args, rtol=1e-4):
    return Case(plain, args, rtol=rtol, options={"memory_limit": mebibytes * MIB})


def _distances(x, y):
    return jnp.sum(x**2, 1)[:, None] + jnp.sum(y**2, 1) - 2 * x @ y.T


def gravity_on_a_prime_count():
    def plain(x, mass):
        offsets = x[None] - x[:, None]
        return jnp.sum(offsets * (mass / (jnp.sum(offsets**2, -1) + 0.1) ** 1.5)[..., None], 1)

    return _limited(16, plain, normal(4001, 3), normal(4001) ** 2)


def contrastive_loss_gradient():
    def loss(a, b):
        logits, rows = a @ b.T, jnp.arange(len(a))
        return -(log_softmax(logits, 1)[rows, rows] + jnp.diag(log_softmax(logits, 0))).mean()

    return _limited(32, jax.value_and_grad(loss, (0, 1)), weights(4096, 64), normal(4096, 64, seed=1))


def shifted_token_loss_gradient():
    def loss(h, w, tokens):
        logits = (h @ w.T)[:, :-1].reshape(-1, len(w))
        picked = logits[jnp.arange(len(logits)), tokens[:, 1:].ravel()]
        return jnp.mean(logsumexp(logits, -1) - picked)

    args = normal(4, 768, 64), weights(12000, 64), integers(12000, 4, 768)
    return _limited(48, jax.value_and_grad(loss, (0, 1)), *args)


def batched_token_loss_gradient():
    def loss(h, w, labels):
        return -jnp.sum(log_softmax(h @ w) * jax.nn.one_hot(labels, w.shape[1])) / labels.size

    return _limited(40, jax.grad(loss, (0, 1)), normal(2, 1500, 96), weights(96, 10000), integers(10000, 2, 1500))


def attention_with_dropout_gradient():
    def loss(q, k, v, key):
        p = softmax(jnp.einsum("bhqd,bhkd->bhqk", q, k) / 6)
        p = jnp.where(jax.random.bernoulli(key, 0.9, p.shape), p / 0.9, 0)
        return jnp.sum(jnp.tanh(p @ v))

    return _limited(
        48, jax.grad(loss, (0, 1, 2)), *(normal(2, 4, 1536, 32, seed=s) for s in range(3)), jax.random.key(0)
    )


def library_attention():
    def plain(q, k, v):
        return jax.nn.dot_product_attention(q, k, v, is_causal=True)

    return _limited(32, plain, *(normal(2, 2048, 4, 32, seed=s) for s in range(3)))


def transformer_gradient():
    def loss(layers, x):
        for qkv, out, up, down in layers:
            q, k, v = (a.reshape(len(x), 4, -1) for a in jnp.split(jax.nn.standardize(x) @ qkv, 3, -1))
            scores = jnp.where(jnp.tri(len(x), dtype=bool), jnp.einsum("qhd,khd->hqk", q, k) / 4, -1e9)
            x = x + jnp.einsum("hqk,khd->qhd", softmax(scores), v).reshape(x.shape) @ out
            x = x + jax.nn.gelu(jax.nn.standardize(x) @ up) @ down
        return jnp.mean(x**2)

    shapes = (64, 192), (64, 64), (64, 256), (256, 64)
    layers = [[weights(*shape, seed=s) for shape in shapes] for s in range(4)]
    return _limited(64, jax.grad(loss), layers, normal(1536, 64))


def nearest_ten():
    args = jnp.round(4 * normal(6000, 16)), jnp.round(4 * normal(9001, 16, seed=1))
    return _limited(16, lambda x, y: lax.top_k(-_distances(x, y), 10), *args)


def k_means_steps():
    def plain(x, centres):
        def step(_, centres):
            members = jax.nn.one_hot(jnp.argmin(_distances(x, centres), 1), len(centres))
            return jnp.round(members.T @ x / jnp.maximum(members.sum(0), 1)[:, None])

        return lax.fori_loop(0, 3, step, centres)

    x = jnp.round(4 * normal(30000, 16))
    return _limited(16, plain, x, x[:1024])


def sinkhorn():
    def plain(x, y):
        kernel = jnp.exp(-_distances(x, y))

        def step(v, _):
            return 1 / (kernel.T @ (1 / (kernel @ v))), None

        return lax.scan(step, jnp.ones(len(y)), length=4)[0]

    return _limited(16, plain, normal(5000, 8, scale=0.3), normal(6000, 8, seed=1, scale=0.3))


def conjugate_gradients():
    def plain(x, y):
        kernel = jnp.exp(-_distances(x, x)) + 100 * jnp.eye(len(x))
        return jax.scipy.sparse.linalg.cg(lambda v: kernel @ v, y, maxiter=4)[0]

    return _limited(16, plain, normal(5000, 8), normal(5000))


def partition_function():
    return _limited(16, lambda x, y: logsumexp(x @ y.T), normal(7000, 8), normal(7001, 8, seed=1))


def monte_carlo_paths():
    def plain(key, strike):
        paths = jnp.exp(jnp.cumsum(0.01 * jax.random.normal(key, (50000, 252)), 1))
        return jnp.maximum(paths.mean(1) - strike, 0).mean()

    return _limited(16, plain, jax.random.key(0), jnp.float32(1))


def clipped_example_gradients():
    def plain(ws, x):
        loss = lambda ws, x: jnp.sum(jnp.tanh(jnp.tanh(x @ ws[0]) @ ws[1]) ** 2)
        clip = lambda grads: [jnp.clip(g, -0.1, 0.1) for g in grads]
        return [g.mean(0) for g in jax.vmap(lambda x: clip(jax.grad(loss)(ws, x)))(x)]

    return _limited(16, plain, [weights(128, 256), weights(256, 128)], normal(1000, 128))


def normalized_network_gradient():
    """Every layer needs the whole batch, so only recomputation helps."""

    def loss(ws, x):
        for w in ws:
            x = x + jnp.tanh(jax.nn.standardize(x @ w, 0))
        return jnp.mean(x**2)

    return _limited(64, jax.grad(loss), [weights(128, 128, seed=s) for s in range(32)], normal(4096, 128), rtol=1e-3)


def unrolled_simulation_gradient():
    def loss(u):
        for _ in range(48):
            u = u + 0.1 * jnp.tanh(jax.scipy.signal.convolve2d(u, jnp.ones((3, 3)) / 9, "same") - u)
        return jnp.sum(u**2)

    return _limited(32, jax.grad(loss), normal(512, 512))


def convolutional_network_gradient():
    def loss(kernels, x):
        for kernel in kernels:
            x = jax.nn.relu(
                lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
            )
        return jnp.mean(x**2)

    kernels = [normal(3, 3, 16, 16, seed=s, scale=0.1) for s in range(6)]
    return _limited(32, jax.grad(loss), kernels, normal(48, 64, 64, 16), rtol=1e-3)


def scanned_layers_gradient():
    def loss(ws, x):
        block = lambda x, w: (x + 0.1 * jax.nn.gelu(x @ w[0]) @ w[1], None)
        return jnp.mean(lax.scan(block, x, ws)[0] ** 2)

    return _limited(
        48, jax.grad(loss), (normal(24, 64, 256, scale=0.1), normal(24, 256, 64, scale=0.1)), normal(4096, 64)
    )


def recurrent_network_gradient():
    def loss(w, u, xs):
        def step(h, x):
            h = jnp.tanh(h @ w + x)
            return h, h

        return jnp.mean(lax.scan(step, jnp.zeros((128, 128)), xs @ u)[1] ** 2)

    return _limited(16, jax.grad(loss, (0, 1)), weights(128, 128), weights(4, 128), normal(1009, 128, 4))


def mapped_simulations():
    """A loop inside a `vmap`: its carry is the large value."""

    def plain(starts, grid):
        def one(start):
            return lax.fori_loop(0, 4, lambda _, u: u + 0.1 * jnp.sin(u[::-1]), start * grid).std()

        return jax.vmap(one)(starts)

    return _limited(16, plain, normal(2048), normal(8192))
