"""200 calls of a transformer block with random lengths from 1 to 1,000: the total time, and the compilations.

    python benchmarks/scripts/changing_sizes.py [--only jit|shapes|buckets]

Each variant runs in a process of its own, so that none finds what another has traced or compiled.
"""

import argparse
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np

import jaxshape

WIDTH, HEADS, CALLS, LONGEST = 64, 4, 200, 1000
SHAPES = (f"n, {WIDTH}", None)
VARIANTS = {
    "jit": jax.jit,
    "shapes": jaxshape.optimize(shapes=SHAPES),
    "buckets": jaxshape.optimize(shapes=SHAPES, buckets="pow2"),
}


def normalize(x):
    return (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + 1e-5)


def block(x, weights):
    n = x.shape[0]
    q, k, v = ((normalize(x) @ weights[name]).reshape(n, HEADS, -1) for name in "qkv")
    scores = jnp.einsum("qhd,khd->hqk", q, k) / np.sqrt(WIDTH // HEADS)
    attention = jax.nn.softmax(jnp.where(jnp.tril(jnp.ones((n, n), bool)), scores, -jnp.inf))
    x = x + jnp.einsum("hqk,khd->qhd", attention, v).reshape(n, WIDTH) @ weights["out"]
    return x + jax.nn.gelu(normalize(x) @ weights["up"]) @ weights["down"]


def measure(name):
    rng = np.random.default_rng(0)
    draw = lambda *shape: jax.device_put(rng.standard_normal(shape, np.float32) / 8)
    weights = {key: draw(WIDTH, WIDTH) for key in ("q", "k", "v", "out")}
    weights |= {"up": draw(WIDTH, 4 * WIDTH), "down": draw(4 * WIDTH, WIDTH)}
    inputs = [draw(n, WIDTH) for n in rng.integers(1, LONGEST + 1, CALLS)]
    events = []
    jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: events.append(event))

    start = time.perf_counter()
    compiled = VARIANTS[name](block)
    for x in inputs:
        compiled(x, weights).block_until_ready()
    seconds = time.perf_counter() - start
    compilations = sum(event.endswith("backend_compile_duration") for event in events)
    print(f"{name:8} {seconds:6.2f} s {compilations:4} compilations")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=VARIANTS)
    if only := parser.parse_args().only:
        measure(only)
    else:
        for variant in VARIANTS:
            subprocess.run([sys.executable, __file__, "--only", variant], check=True)
