"""Sweeps `memory_limit` for attention with its gradient, from the full peak down to the smallest reachable.

    python benchmarks/sweeps/memory_limit.py --plot=docs/memory-sweep.svg

The exit status is 1 if resident memory exceeds any limit. The plot needs matplotlib.
"""

import re
import timeit

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags

import jaxshape
from jaxshape.compat.hlo import assigned_bytes
from jaxshape.tools.measure.call import Call
from jaxshape.tools.measure.memory import resident_bytes, return_freed_memory_at_once

MIB = 2**20
TOKENS = flags.DEFINE_integer("tokens", 2048, "The length of the sequence.", lower_bound=2)
HEADS = flags.DEFINE_integer("heads", 4, "The number of heads.", lower_bound=1)
POINTS = flags.DEFINE_integer("points", 7, "How many limits to try.", lower_bound=2)
REPEATS = flags.DEFINE_integer("repeats", 3, "Timed calls for each limit. With 0, only memory is measured.")
PLOT = flags.DEFINE_string("plot", None, "Where to draw time against memory.")


def loss(q, k, v):
    scores = jnp.where(jnp.tri(len(q), dtype=bool), jnp.einsum("qhd,khd->hqk", q, k) / 8, -jnp.inf)
    return jnp.sum(jnp.einsum("hqk,khd->qhd", jax.nn.softmax(scores), v) ** 2)


gradient = jax.grad(loss, (0, 1, 2))


def smallest_peak(args):
    try:
        jaxshape.optimize(gradient, memory_limit=1).lower(*args)
    except ValueError as refusal:
        return int(re.search(r"reach is (\d+) bytes", str(refusal))[1])
    raise AssertionError("a limit of one byte was accepted")


def milliseconds(function, args):
    times = timeit.repeat(lambda: jax.block_until_ready(function(*args)), number=1, repeat=REPEATS.value)
    return 1e3 * min(times, default=np.nan)


def peak_bytes(function, args):
    """XLA's threads take some MiB when each first meets a kind of kernel, and keep them for all later programs."""
    call = Call(function, args)
    for _ in range(3):
        call.seconds()
    return max(resident_bytes(call) for _ in range(3))


def plot(limits, peaks, times, path):
    from matplotlib import pyplot, ticker

    figure, axes = pyplot.subplots(figsize=(6.4, 3.4), layout="constrained")
    axes.hlines(times[1:], peaks[1:], limits, color="0.7")
    axes.plot(limits, times[1:], "|", color="0.4", markersize=9, label="limit")
    axes.plot(peaks[1:], times[1:], "o", label="optimize")
    axes.plot(peaks[:1], times[:1], "s", label="jax.jit")
    axes.set(xscale="log", ylim=0, xlabel="resident memory (MiB)", ylabel="time (ms)")
    axes.set_title(f"Causal attention with its gradient, {TOKENS.value} tokens, jax {jax.__version__}")
    axes.set_xticks([2**power for power in range(int(np.log2(min(peaks))), int(np.log2(max(peaks))) + 2)])
    axes.xaxis.set(major_formatter=ticker.ScalarFormatter(), minor_locator=ticker.NullLocator())
    axes.legend()
    with pyplot.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)


def main(_):
    return_freed_memory_at_once()  # before any call, or the pages that it leaves behind hide later peaks
    args = jax.block_until_ready(
        [jax.random.normal(jax.random.key(s), (TOKENS.value, HEADS.value, 64)) for s in range(3)]
    )
    plain = jax.jit(gradient).lower(*args).compile()
    limits = [round(limit) for limit in np.geomspace(assigned_bytes(plain), smallest_peak(args), POINTS.value)]
    functions = [plain, *(jaxshape.optimize(gradient, memory_limit=x).lower(*args).compile() for x in limits)]
    times = [milliseconds(function, args) for function in functions]
    peaks = [peak_bytes(function, args) for function in functions]

    print(f"{'jax.jit':>18}: {peaks[0] / MIB:6.1f} MiB, {times[0]:6.0f} ms")
    for limit, peak, time in zip(limits, peaks[1:], times[1:], strict=True):
        verdict = "within" if peak <= limit else "EXCEEDED"
        print(f"limit {limit / MIB:8.1f} MiB: {peak / MIB:6.1f} MiB, {time:6.0f} ms, {verdict}")
    if PLOT.value:
        plot(np.divide(limits, MIB), np.divide(peaks, MIB), times, PLOT.value)
    return int(any(np.greater(peaks[1:], limits)))


if __name__ == "__main__":
    app.run(main)
