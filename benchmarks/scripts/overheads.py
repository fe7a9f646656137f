"""What jaxshape itself costs: a repeated call, rewriting beside compiling, a large report, and outer transformations.

python benchmarks/scripts/overheads.py [rewriting] [call] [report] [outer]
"""

import functools
import multiprocessing
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxshape
from jaxshape.compat.jaxprs import operation_count
from jaxshape.tools.measure.call import Call
from jaxshape.tools.measure.timing import time_in_turns

normal = lambda *shape: jax.device_put(np.random.default_rng(shape).standard_normal(shape, "f4") / shape[-1] ** 0.5)


def seconds(action):
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def ratio(first, second, *args, budget=0.5):
    """The time of `first` over that of `second`."""
    calls = [Call(first, args), Call(second, args)]
    for call in calls:
        call.seconds()
    times = time_in_turns({place: call.seconds for place, call in enumerate(calls)}, budget)
    return times[0].value / times[1].value


def rewriting_seconds(fun, *args):
    jax.jit(fun).trace(*args)  # so that tracing is not counted
    return seconds(lambda: jaxshape.explain(fun, *args))


def training_step(layers, x):
    """Each layer has another width, so there is no loop to roll."""

    def loss(layers):
        h = x
        for norm, qkv, up, down in layers:
            q, k, v = jnp.split(norm * jax.nn.standardize(h) @ qkv, 3, -1)
            h = h + jax.nn.softmax(q @ k.mT / 8) @ v
            h = h + jax.nn.gelu(jax.nn.standardize(h) @ up) @ down
        return jnp.mean(h**2)

    return jax.tree.map(lambda p, g: p - 0.01 * g / (jnp.abs(g) + 1e-8), layers, jax.grad(loss)(layers))


def training_arguments(depth):
    layers = [(normal(64), normal(64, 192), normal(64, 64 + n), normal(64 + n, 64)) for n in range(depth)]
    return layers, normal(4, 32, 64)


def chain(length):
    def fun(x):
        for choice in np.random.default_rng(0).integers(0, 4, length):
            x = (lax.sin, lax.neg, lambda x: lax.mul(x, x), lambda x: lax.transpose(x, (1, 0)))[choice](x)
        return x

    return fun


PRODUCTS = {
    "chain": (lambda a, b, v: a @ b @ v, (512, 512), (512, 512), (512,)),
    "trace": (lambda a, b: jnp.trace(a @ b), (512, 512), (512, 512)),
    "linear attention": (lambda q, k, v: q @ k.T @ v, (1024, 32), (1024, 32), (1024, 32)),
    "diagonal": (lambda p, c: jnp.diag(c.T @ p @ c), (128, 128), (128, 2048)),
    "kronecker": (lambda a, b, v: jnp.kron(a, b) @ v, (48, 48), (48, 48), (48 * 48,)),
    "low rank": (lambda a, b, w, x: x @ (w + a @ b), (768, 8), (8, 768), (768, 768), (32, 768)),
    "reflection": (lambda v, a: (jnp.eye(512) - 2 * jnp.outer(v, v) / (v @ v)) @ a, (512,), (512, 512)),
}


def outer_transformations(fun, args):
    loss = lambda *args: jnp.tanh(fun(*args)).sum()
    gradient = functools.partial(jax.grad, argnums=range(len(args)))
    batched = functools.partial(jax.vmap, in_axes=(*[None] * (len(args) - 1), 0))
    stacked = *args[:-1], jnp.stack([args[-1]] * 8)
    return (
        ratio(jaxshape.optimize(batched(fun)), jax.jit(batched(jaxshape.optimize(fun))), *stacked),
        ratio(jaxshape.optimize(gradient(loss)), jax.jit(gradient(jaxshape.optimize(loss))), *args),
    )


def first_report(name):
    """In a new process, so that loading the rules and the libraries for plots counts too."""
    fun, args = (chain(5_000), [normal(4, 4)]) if name == "chain" else (training_step, training_arguments(23))
    tracing = seconds(lambda: jax.jit(fun).trace(*args))
    start = time.perf_counter()
    explained = jaxshape.explain(fun, *args)
    middle = time.perf_counter()
    page = explained._repr_html_()
    end = time.perf_counter()
    return (
        f"a report on a {name} of 5,000 operations: {tracing + end - start:.2f} s and {len(page) / 1e6:.2f} MB "
        f"(JAX's tracing {tracing:.2f} s, rewriting {middle - start:.2f} s, the page {end - middle:.2f} s)"
    )


def call():
    tiny = lambda x: x + 1
    print(f"a repeated call, over jax.jit's: {ratio(jaxshape.optimize(tiny), jax.jit(tiny), normal(4)):.2f}")


def rewriting():
    print(f"loading the rules, once for a process: {rewriting_seconds(chain(1), normal(4, 4)):.2f} s")
    args = training_arguments(23)
    ours, lowered = rewriting_seconds(training_step, *args), jax.jit(training_step).lower(*args)
    count = operation_count(jax.make_jaxpr(training_step)(*args))
    print(f"{count} equations: rewriting {ours:.2f} s, XLA's compile {seconds(lowered.compile):.2f} s")

    short, long = (rewriting_seconds(chain(length), normal(4, 4)) for length in (5_000, 50_000))
    print(f"chains of 5,000 and 50,000 equations: {short:.2f} s and {long:.2f} s, {long / short:.1f} times")


def report():
    for name in ("chain", "training step"):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print(pool.apply(first_report, [name]))


def outer():
    print("the speed with jit of vmap or of grad outside, over that with it inside:")
    for name, (fun, *shapes) in PRODUCTS.items():
        under_vmap, under_grad = outer_transformations(fun, [normal(*shape) for shape in shapes])
        print(f"  {name:18} vmap {under_vmap:.2f}  grad {under_grad:.2f}")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (rewriting, call, report, outer)}
    if not set(sys.argv[1:]) <= set(parts):
        sys.exit(__doc__)
    for name in [name for name in parts if name in sys.argv[1:]] or parts:
        parts[name]()
