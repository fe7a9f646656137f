"""Training steps of three kinds of network. Each function gives the step and its arguments."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxshape
from jaxshape.tools.measure import memory
from jaxshape.tools.measure.call import Call
from jaxshape.tools.measure.timing import time_in_turns


def _normal(*shape):
    return jnp.asarray(np.random.default_rng(shape).standard_normal(shape, np.float32) / shape[0] ** 0.5)


def _with_momentum(logits, params, inputs, labels):
    def loss(params, inputs, labels):
        return -jnp.take_along_axis(jax.nn.log_softmax(logits(params, inputs)), labels[..., None], -1).mean()

    def step(params, velocity, inputs, labels):
        value, grads = jax.value_and_grad(loss)(params, inputs, labels)
        velocity = jax.tree.map(lambda v, g: 0.9 * v + g, velocity, grads)
        return jax.tree.map(lambda p, v: p - 0.01 * v, params, velocity), velocity, value

    return step, (params, jax.tree.map(jnp.zeros_like, params), inputs, labels)


def mlp(batch=4096, width=512, depth=4):
    def logits(params, x):
        for w, b in params[:-1]:
            x = jax.nn.relu(x @ w + b)
        return x @ params[-1][0] + params[-1][1]

    params = [(_normal(width, size), jnp.zeros(size)) for size in [width] * depth + [10]]
    return _with_momentum(logits, params, _normal(batch, width), jnp.arange(batch) % 10)


def cnn(batch=64, width=32, depth=3):
    def logits(params, x):
        for w in params[:-1]:
            x = jax.nn.relu(lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC")))
        return x.mean((1, 2)) @ params[-1]

    params = [*(_normal(3, 3, size, width) / size for size in [3] + [width] * (depth - 1)), _normal(width, 10)]
    return _with_momentum(logits, params, _normal(batch, 32, 32, 3), jnp.arange(batch) % 10)


def transformer(batch=8, width=128, depth=2, length=256, heads=4, vocabulary=512):
    def block(x, qkv, out, up, down):
        q, k, v = (y.reshape(batch, length, heads, -1) for y in jnp.split(jax.nn.standardize(x) @ qkv, 3, -1))
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / q.shape[-1] ** 0.5
        weights = jax.nn.softmax(jnp.where(jnp.tri(length, dtype=bool), scores, -1e9))
        x = x + jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(x.shape) @ out
        return x + jax.nn.gelu(jax.nn.standardize(x) @ up) @ down

    def logits(params, tokens):
        embedding, blocks = params
        x = embedding[tokens]
        for weights in blocks:
            x = block(x, *weights)
        return x @ embedding.T

    sizes = [(1, 3), (1, 1), (1, 4), (4, 1)]
    blocks = [[_normal(rows * width, columns * width) for rows, columns in sizes] for _ in range(depth)]
    tokens = jnp.arange(batch * length).reshape(batch, length) * 7 % vocabulary
    return _with_momentum(logits, (_normal(vocabulary, width), blocks), tokens, jnp.roll(tokens, -1, 1))


def _print_peaks(stepwise, args):
    memory.return_freed_memory_at_once()
    plan = jaxshape.plan(stepwise, *args)
    jax.block_until_ready(stepwise(*args))
    resident = memory.resident_bytes(Call(stepwise, args))
    print("bytes of the lower bound, the plan and the run:", plan.lower_bound_bytes, plan.peak_bytes, resident)


def _print_times(stepwise, args):
    calls = {"op by op": Call(stepwise.__wrapped__, args), "stepwise": Call(stepwise, args)}
    for call in calls.values():
        call.seconds()
    for name, seconds in time_in_turns({name: call.seconds for name, call in calls.items()}, 1.0).items():
        print(f"{name}: {seconds.value:.4f} s")


if __name__ == "__main__":
    step, args = {"mlp": mlp, "cnn": cnn, "transformer": transformer}[sys.argv[1]]()
    (_print_times if "--speed" in sys.argv else _print_peaks)(jaxshape.optimize(step, mode="stepwise"), args)
