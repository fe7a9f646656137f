"""Measures the rates of the cost model on this machine: `python -m jaxshape.bench.calibrate [--write]`.

Each rate is the slope between two programs that differ in that one kind of work, so the cost of a call cancels.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags, logging
from jax import lax

from jaxshape.backends.cost import RATES_FILE, model_for, read_rates
from jaxshape.compat.devices import default_machine
from jaxshape.system.files import write_whole
from jaxshape.tools.measure.call import Call
from jaxshape.tools.measure.timing import time_in_turns

Program = tuple[Any, ...]  # a function, and then its arguments


class Probe(NamedTuple):
    """A program that measures one rate.

    `program(n)` does `work(n)` units of that kind of work, and a constant amount besides.
    """

    program: Callable[[int], Program]
    work: Callable[[int], float]
    sizes: tuple[int, int]


def probes(scale: int = 1) -> dict[str, Probe]:
    """A probe for each rate of the cost model. An accelerator needs a larger `scale` to be kept busy."""
    rng = np.random.default_rng(0)
    floats = lambda *shape: jnp.asarray(rng.random(shape, np.float32))
    integers = lambda high, *shape: jnp.asarray(rng.integers(0, high, shape, np.int32))

    def pairs(count: int) -> Program:
        # The usual mix, on little memory: broadcasts, 3 simple operations, 1 that counts as 6, and a sum.
        return lambda x, y: jnp.exp(-jnp.square(x[:, None] - y)).sum(1), floats(count), floats(512)

    def launches(count: int) -> Program:
        # Neither fuses with the other, and a loop this wide is not compiled into one kernel.
        step = lambda x, w: jnp.abs(x @ w) / 16
        return lambda x, w: lax.scan(lambda x, _: (step(x, w), None), x, length=count)[0], floats(2, 16), floats(16, 16)

    def trips(count: int) -> Program:
        step = lambda x, i: (x.at[i].get(mode="promise_in_bounds"),) * 2
        return lambda x, at: lax.scan(lambda i, _: step(x, i), at, length=count), integers(512, 512), integers(512, 64)

    def rows(count: int) -> Program:
        there_and_back = lambda x, at: x.at[at].add(x[at])
        return there_and_back, floats(1 << 14), integers(1 << 14, count)

    square = lambda make: lambda n: (jnp.matmul, make(n, n), make(n, n))
    return {
        "product": Probe(square(floats), lambda n: 2 * n**3, (128 * scale, 512 * scale)),
        "integer_product": Probe(square(lambda *s: integers(8, *s)), lambda n: 2 * n**3, (64 * scale, 256 * scale)),
        "operation": Probe(pairs, lambda count: 10 * 512 * count, (scale**2 << 6, scale**2 << 10)),
        "byte": Probe(lambda n: (jnp.add, floats(n), floats(n)), lambda n: 12 * n, (scale << 16, scale << 21)),
        "kernel": Probe(launches, lambda count: 3 * count, (100, 1000)),
        "trip": Probe(trips, lambda count: count, (200, 2000)),
        "batch_item": Probe(
            lambda n: (jnp.matmul, floats(n, 4, 4), floats(n, 4, 4)), lambda n: n, (scale << 8, scale << 13)
        ),
        "indexed_row": Probe(rows, lambda count: 2 * count, (scale << 12, scale << 17)),
    }


def seconds_per_unit(chosen: Mapping[str, Probe], budget: float) -> dict[str, float]:
    timers = {(name, n): _timer(*probe.program(n)) for name, probe in chosen.items() for n in probe.sizes}
    times = time_in_turns(timers, budget)
    slopes = {}
    for name, (_, work, (small, large)) in chosen.items():
        slopes[name] = (times[name, large].value - times[name, small].value) / (work(large) - work(small))
        if slopes[name] <= 0:
            raise RuntimeError(f"More work of the kind {name!r} took no longer. Calibrate on an idle machine.")
    return slopes


def _timer(function: Any, *arguments: Any) -> Callable[[], float]:
    return Call(jax.jit(function).lower(*arguments).compile(), arguments).seconds


def rates_from(seconds: Mapping[str, float]) -> dict[str, float]:
    rates = {
        "product_flops": 1 / seconds["product"],
        "flops": 1 / seconds["operation"],
        "bytes": 1 / seconds["byte"],
        "kernel_seconds": seconds["kernel"],
        "trip_seconds": seconds["trip"],
        "batch_item_seconds": seconds["batch_item"],
        "indexed_row_seconds": seconds["indexed_row"],
        "integer_product_slowdown": seconds["integer_product"] / seconds["product"],
    }
    return {name: float(f"{rate:.2g}") for name, rate in rates.items()}  # the noise is in the next digit


def store(path: Path, platform: str, version: str, rates: Mapping[str, float]) -> None:
    """Writes the rates to the file. Those of other platforms and versions, and those that no probe measures, stay."""
    table = read_rates(path)
    table.setdefault(platform, {}).setdefault(version, {}).update(rates)
    write_whole(path, json.dumps(table, indent=2) + "\n")


def main(arguments: Sequence[str]) -> None:
    if len(arguments) > 1:
        raise app.UsageError(f"Calibration takes only flags, but got {arguments[1]!r}.")
    (platform,), version = default_machine().platforms, ".".join(map(str, jax.__version_info__[:2]))
    rates = rates_from(seconds_per_unit(probes(1 if platform == "cpu" else 8), flags.FLAGS.seconds))
    print(f"{platform + ', jax ' + version:28}{'in use':>10}{'measured':>10}")
    for name, rate in rates.items():
        print(f"{name:28}{model_for(platform).rates[name]:10.2g}{rate:10.2g}")
    if flags.FLAGS.write:
        store(RATES_FILE, platform, version, rates)
        print(f"Stored in {RATES_FILE}")


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)
    flags.DEFINE_bool("write", False, "Store the rates in the installed package, for this platform and JAX version.")
    flags.DEFINE_float("seconds", 10, "How long to measure.", lower_bound=0)
    app.run(main)
