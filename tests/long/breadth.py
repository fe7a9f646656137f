"""Every public function of JAX that takes arrays, through `optimize(strict=True)`, with its gradient.

python tests/long/breadth.py [--buckets] [PATTERN ...]
"""

import argparse
import fnmatch
import inspect
import sys
import warnings
from collections import Counter

import frame
import jax
import jax.numpy as jnp
import numpy as np
from breadth_calls import calls_of, public_functions
from oracle import assert_agree
from support import equations

import jaxshape
from jaxshape.ir.properties import has_ordinary_params

BATCH = 24  # functions in one program


class Call:
    """A function on fixed arguments, of which the arrays are traced."""

    def __init__(self, name, function, arguments):
        self.name, self._function, self._arguments = name, function, arguments
        self.arrays = [x for x in jax.tree.leaves(arguments) if isinstance(x, jax.Array)]
        self.has_gradient = False

    def results(self, arrays):
        rest = iter(arrays)
        arguments = jax.tree.map(lambda x: next(rest) if isinstance(x, jax.Array) else x, self._arguments)
        leaves = [x for x in jax.tree.leaves(self._function(*arguments)) if isinstance(x, jax.Array)]
        return [jax.random.key_data(x) if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key) else x for x in leaves]

    def gradient(self, arrays, wrap=lambda f: f):
        def loss(arrays):
            floats = [x.real for x in self.results(arrays) if jnp.issubdtype(x.dtype, jnp.inexact)]
            return sum(jnp.sum(x * (np.arange(x.size).reshape(x.shape) % 3 - 0.5)) for x in floats)

        return [x for x in jax.grad(wrap(loss), allow_int=True)(arrays) if x.dtype != jax.dtypes.float0]


def _traces(fun, *args):
    try:
        return bool(jax.jit(fun).trace(*args).lower().out_info)
    except Exception:  # these are not arguments that the function takes
        return False


def find_call(name, function, with_gradient=True):
    for adapted, arguments in calls_of(name, function):
        call = Call(name, adapted, arguments)
        if _traces(call.results, call.arrays):
            call.has_gradient = with_gradient and _traces(call.gradient, call.arrays)
            return call


def check(calls):
    optimize, arrays = jaxshape.optimize(strict=True), [call.arrays for call in calls]

    def program(arrays):
        pairs = zip(calls, arrays, strict=True)
        return [(call.results(xs), (call.has_gradient and call.gradient(xs)) or []) for call, xs in pairs]

    def outer_gradients(arrays):
        return [call.gradient(xs, optimize) for call, xs in zip(calls, arrays, strict=True) if call.has_gradient]

    traced = jax.jit(program).trace(arrays)
    unknown = [x for x in equations(traced.jaxpr) if not has_ordinary_params(x.primitive, x.params)]
    assert not unknown, f"{unknown[0].primitive} has unknown parameters among {sorted(unknown[0].params)}"
    try:
        want = traced.lower().compile()(arrays)
    except jax.errors.JaxRuntimeError:
        if len(calls) == 1:
            raise
        for call in calls:  # jax 0.10 cannot compile `mulhi` beside a `shard_map`
            check([call])
        return
    gradients = [gradient for call, (_, gradient) in zip(calls, want, strict=True) if call.has_gradient]
    assert_agree(optimize(program)(arrays), want)
    assert_agree(jax.jit(outer_gradients)(arrays), gradients)


def faults(calls):
    try:
        check(calls)
    except Exception as error:
        half = len(calls) // 2
        within = [*faults(calls[:half]), *faults(calls[half:])] if half else []
        return within or [f"{' '.join(call.name for call in calls)}: {frame.summary(error)}"]
    return []


def check_in_a_bucket(call):
    """With each axis of size 4 symbolic, and padded to 7."""
    spec = [", ".join("n" if size == 4 else "_" for size in x.shape) for x in call.arrays]
    if "n" not in "".join(spec):
        return "without such an axis"
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", jaxshape.OptimizationWarning)
        got = jaxshape.optimize(call.results, shapes=(spec,), buckets={"n": (7,)})(call.arrays)
    assert_agree(got, jax.jit(call.results)(call.arrays))
    causes = [str(x.message) for x in caught if x.category is jaxshape.OptimizationWarning]
    assert all("for each size" in cause for cause in causes), causes
    return "compiled for each size" if causes else "padded"


def in_buckets(functions):
    counts = Counter()
    for name, function in functions.items():
        try:
            if call := find_call(name, function, with_gradient=False):
                counts[check_in_a_bucket(call)] += 1
        except Exception as error:
            counts["faults"] += 1
            print(f"FAULT {name}: {frame.summary(error)}", flush=True)
    print(dict(counts))
    return bool(counts["faults"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="of names, such as 'numpy.linalg.*'")
    parser.add_argument("--buckets", action="store_true", help="on padded arrays, without gradients")
    flags = parser.parse_args()
    warnings.simplefilter("ignore")  # of deprecated functions, and of the arguments that are tried
    frame.run_tidied_graphs_too()
    is_wanted = lambda name: any(fnmatch.fnmatch(name, pattern) for pattern in flags.patterns)
    functions = {name: x for name, x in public_functions().items() if is_wanted(name)}
    if flags.buckets:
        return in_buckets(functions)
    counts, batch, missing = Counter(), [], []
    for place, (name, function) in enumerate(functions.items(), 1):
        if call := find_call(name, function):
            batch.append(call)
            counts.update(functions=1, gradients=call.has_gradient)
        elif inspect.isfunction(inspect.unwrap(function)):
            missing.append(name)
        if len(batch) == BATCH or (batch and place == len(functions)):
            for fault in faults(batch):
                counts["faults"] += 1
                print("FAULT", fault)
            print(f"up to {name}: {dict(counts)}", flush=True)
            batch = []
            frame.outcomes.clear()
            jax.clear_caches()
    print(f"{len(missing)} functions give no traced array from any arguments that were tried:", *missing)
    return bool(counts["faults"])


if __name__ == "__main__":
    sys.exit(main())
