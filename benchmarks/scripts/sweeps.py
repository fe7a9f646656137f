"""Times every point of the sweeps in one process, which is several times quicker than `jaxshape bench`.

python benchmarks/scripts/sweeps.py

A point that lowers to the module of `jax.jit` is not timed. One that reads under 0.9 is timed again for longer, and
that reading counts. The exit status is 1 if it stays there.
"""

import re
import sys

import jax

import jaxshape
from jaxshape.bench import suites
from jaxshape.measure.call import Call
from jaxshape.measure.timing import time_in_turns

FLOOR = 0.9


def speedup(calls, budget):
    times = time_in_turns({place: call.seconds for place, call in enumerate(calls)}, budget=budget)
    return times[0].value / times[1].value


def measured(case):
    """`jit/ours`, or None if they are one program."""
    lowered = [f.lower(*case.args) for f in (jax.jit(case.plain), jaxshape.optimize(case.plain, **case.options))]
    if len({re.sub(r"^module @\S+", "", x.as_text()) for x in lowered}) == 1:
        return None
    calls = [Call(x.compile(), case.args) for x in lowered]
    for call in calls:
        call.seconds()
    first = speedup(calls, 0.1)
    return first if first >= FLOOR else speedup(calls, 1.5)


if __name__ == "__main__":
    ratios = {}
    for path in suites.find(["sweep_linalg", "sweep_lowering"]):
        for name, build in suites.load_cases(path).items():
            ratios[name] = ratio = measured(build())
            print(f"{name:60} {'as jax.jit' if ratio is None else f'{ratio:.2f}'}", flush=True)
    timed = {name: ratio for name, ratio in ratios.items() if ratio is not None}
    lowest = min(timed, key=timed.get)
    print(f"{len(ratios)} points, {len(timed)} timed. The lowest is {lowest}, at {timed[lowest]:.2f}.")
    sys.exit(timed[lowest] < FLOOR)
