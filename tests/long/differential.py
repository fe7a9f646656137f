"""Random programs under every level, option and transformation, against JAX. A fault is shrunk and printed.

python tests/long/differential.py --first=0 --count=50000 --seconds=3600
"""

import argparse
import sys
import tempfile
import time
import traceback
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import frame
import jax
import jax.numpy as jnp
import numpy as np
from generator import Program, all_pieces
from jax import lax
from jax.extend.core import jaxpr_as_fun
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from oracle import assert_agree, loss_of, shrunk
from support import largest_value

import jaxshape
from jaxshape.catalog import builtin_rules
from jaxshape.rewrite.errors import Refusal

MAX_ELEMENTS = 2**21
PIECES = all_pieces()


def _some(args, seed):
    """Chooses the first argument, and about half of the others."""
    return [at == 0 or (seed >> at) % 2 == 0 for at in range(len(args))]


def _stacked(args, chosen):
    return [jnp.stack([x, x]) if is_chosen else x for x, is_chosen in zip(args, chosen, strict=True)]


def _mixed(rows, args, chosen):
    return [row if is_chosen else x for row, x, is_chosen in zip(rows, args, chosen, strict=True)]


def _differentiated(derivative):
    def transformation(fun, args, seed):
        loss, floats = loss_of(fun, args)
        return derivative(loss, floats)

    return transformation


def _vmap(fun, args, seed):
    chosen = _some(args, seed)
    return jax.vmap(fun, [0 if x else None for x in chosen])(*_stacked(args, chosen))


def _scan(fun, args, seed):
    chosen = _some(args, seed)
    rows = [jnp.stack([x] * 3) for x in args]
    return lax.scan(lambda _, rows: (None, fun(*_mixed(rows, args, chosen))), None, rows)[1]


def _shard_map(fun, args, seed):
    chosen, mesh = _some(args, seed), jax.make_mesh((2,), ("x",), axis_types=(AxisType.Auto,))
    body = lambda *xs: [y[None] for y in fun(*(x[0] if c else x for x, c in zip(xs, chosen, strict=True)))]
    specs = tuple(P("x") if x else P() for x in chosen)
    return jax.shard_map(body, mesh=mesh, in_specs=specs, out_specs=P("x"))(*_stacked(args, chosen))


DERIVATIVES = {
    "grad": _differentiated(lambda loss, xs: jax.grad(loss)(xs)),
    "jvp": _differentiated(lambda loss, xs: jax.jvp(loss, [xs], [xs])),
    "hessian": _differentiated(lambda loss, xs: jax.jvp(jax.grad(loss), [xs], [xs])),  # its product with a vector
}
TRANSFORMATIONS = {
    "plain": lambda fun, args, seed: fun(*args),
    "vmap": _vmap,
    "scan": _scan,
    "shard_map": _shard_map,
    **DERIVATIVES,
}
_FOLDER = tempfile.TemporaryDirectory()
OPTIONS = {
    "default": {},
    "stepwise": {"mode": "stepwise"},
    "memory_limit": {"memory_limit": "256KiB"},
    "stepwise with a limit": {"mode": "stepwise", "memory_limit": "256KiB"},
    "check": {"check": True},
    "tune": {"tune": Path(_FOLDER.name)},
}


@dataclass(frozen=True)
class Trial:
    program: Program
    transformation: str
    is_inside: bool  # whether the transformation is inside `optimize`
    options: str
    has_extremes: bool  # NaN, infinities and signed zeros in any argument, which only "exact" must keep in place

    @classmethod
    def random(cls, seed):
        rng = np.random.default_rng([seed, 1])
        program = replace(Program.random(seed, PIECES), scale=int(rng.choice([1, 1, 1, 1, 2, 3, 8, 32])))
        transformation = str(rng.choice(["plain"] * 4 + ["grad", "vmap", *TRANSFORMATIONS]))
        options = str(rng.choice(list(OPTIONS), p=[0.8, 0.06, 0.08, 0.02, 0.035, 0.005]))
        has_extremes = program.numerics == "exact" and transformation not in DERIVATIVES and rng.random() < 0.7
        return cls(program, transformation, bool(rng.random() < 0.6), options, has_extremes)

    def smaller(self):
        simpler = replace(self, transformation="plain"), replace(self, options="default")
        programs = *self.program.smaller(), replace(self.program, scale=1)
        return [x for x in (*simpler, *(replace(self, program=x) for x in programs)) if x != self]

    def transformed(self, fun):
        return lambda *args: TRANSFORMATIONS[self.transformation](fun, args, self.program.seed)

    def arguments(self):
        rng = np.random.default_rng(self.program.seed)

        def spoiled(x):
            rare = rng.choice([np.nan, np.inf, -np.inf, -0.0, -0.0], x.shape).astype(x.dtype)
            return jnp.asarray(np.where(rng.random(x.shape) < 0.05, rare, x))

        is_spoiled = lambda x: self.has_extremes and jnp.issubdtype(x.dtype, jnp.floating)
        return [spoiled(x) if is_spoiled(x) else x for x in self.program.arguments()]


def run(trial):
    """Returns what became of the trial, and raises on a fault."""
    try:
        args = trial.arguments()
        jaxpr = jax.make_jaxpr(trial.program)(*args)  # once, since tracing takes as long as compiling
        program = jaxpr_as_fun(jaxpr)
        traced = jax.jit(plain := trial.transformed(program)).trace(*args)
    except (TypeError, ValueError, IndexError, NotImplementedError, MemoryError):
        return "not valid in JAX"  # such as the gradient of a `while`
    if largest_value(traced.jaxpr) > MAX_ELEMENTS:
        return "too large"
    optimize = jaxshape.optimize(strict=True, numerics=trial.program.numerics, **OPTIONS[trial.options])
    is_outermost = trial.is_inside or trial.transformation == "plain"
    ours = optimize(plain) if is_outermost else jax.jit(trial.transformed(optimize(program)))
    frame.outcomes.clear()
    try:
        ours.lower(*args)
        if trial.options == "default" and is_outermost and all(x.after is x.before for x in frame.outcomes):
            return "unchanged"
        want = traced.lower().compile()(*args)
        if trial.transformation in DERIVATIVES and not _is_finite((args, want)):
            return "no finite derivative"
        got = ours(*args)
    except Refusal as refusal:
        if "cannot be met" not in str(refusal):
            raise
        return "over the memory limit"
    on_the_way = [*args, *jaxpr.out_avals]
    try:
        assert_agree(got, want, on_the_way)
    except AssertionError:  # `jax.jit` is the cheaper oracle, but has bugs of its own
        assert_agree(got, plain(*args), on_the_way)
    return "agreed"


def _is_finite(tree):
    return all(np.isfinite(np.asarray(x, np.complex64)).all() for x in jax.tree.leaves(tree))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=50_000)
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop after this long")
    flags = parser.parse_args()
    frame.run_tidied_graphs_too()
    counts, fired, deadline = Counter(), set(), time.monotonic() + flags.seconds
    for seed in range(flags.first, flags.first + flags.count):
        trial = Trial.random(seed)
        try:
            counts[run(trial)] += 1
        except Exception as error:
            counts["FAULT"] += 1
            print(f"FAULT {shrunk(trial, run)}\n  {frame.summary(error)}", flush=True)
            if flags.count == 1:
                traceback.print_exception(error)
        fired |= {rewrite.rule for outcome in frame.outcomes for rewrite in outcome.context.rewrites}
        if seed % 10 == 9:
            print(f"up to seed {seed}: {dict(counts)}", flush=True)
        if seed % 200 == 199:
            jax.clear_caches()  # each executable holds memory mappings, of which a process has a limited number
        if time.monotonic() > deadline:
            break
    print(f"{counts.total()} programs on jax {jax.__version__}: {dict(counts)}")
    print("Rules that never fired:", *sorted({rule.name for rule in builtin_rules()} - fired))
    return bool(counts["FAULT"])


if __name__ == "__main__":
    sys.exit(main())
