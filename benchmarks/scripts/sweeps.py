"""Times every point of the sweeps in one process, which is several times quicker than `jaxshape bench`.

python benchmarks/scripts/sweeps.py

A point that lowers to the module of `jax.jit` is not timed. One that reads under 0.9 is timed again for longer, and
that reading counts. The exit status is 1 if it stays there.
"""

import re
import sys

import jax
from overheads import ratio

import jaxshape
from jaxshape.bench import suites

FLOOR = 0.9


def measured(case):
    """`jit/ours`, or None if they are one program."""
    lowered = [f.lower(*case.args) for f in (jax.jit(case.plain), jaxshape.optimize(case.plain, **case.options))]
    if len({re.sub(r"^module @\S+", "", x.as_text()) for x in lowered}) == 1:
        return None
    compiled = [x.compile() for x in lowered]
    first = ratio(*compiled, *case.args, budget=0.1)
    return first if first >= FLOOR else ratio(*compiled, *case.args, budget=1.5)


if __name__ == "__main__":
    ratios = {}
    for path in suites.find(["sweep_linalg", "sweep_lowering"]):
        for name, build in suites.load_cases(path).items():
            ratios[name] = gain = measured(build())
            print(f"{name:60} {'as jax.jit' if gain is None else f'{gain:.2f}'}", flush=True)
    timed = {name: gain for name, gain in ratios.items() if gain is not None}
    lowest = min(timed, key=timed.get)
    print(f"{len(ratios)} points, {len(timed)} timed. The lowest is {lowest}, at {timed[lowest]:.2f}.")
    sys.exit(timed[lowest] < FLOOR)
