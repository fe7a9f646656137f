"""What a seed stands for: a program, a transformation of it, options, special values, and a way to run it."""

import functools
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from generator import Program, all_pieces
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from mutation import mutated, with_inner_value
from oracle import loss_of
from pieces import wide

from jaxshape.catalog import builtin_rules

DERIVATIVES = ("grad", "jvp", "hessian")
_ROWS = {"vmap": 3, "scan": 3, "shard_map": 2}
# With their weights, by whether XLA compiles the program.
_TRANSFORMATIONS = {
    False: {"plain": 66, "grad": 10, "jvp": 4, "hessian": 2, "vmap": 12, "scan": 6},
    True: {"plain": 60, "grad": 10, "jvp": 4, "hessian": 2, "vmap": 12, "scan": 6, "shard_map": 6},
}
_OPTIONS = {
    False: {"default": 55, "close calls": 25, "disable": 10, "memory_limit": 10},
    True: {
        **{"default": 62, "disable": 3, "rules": 2, "donate": 5, "check": 3, "tune": 1, "shapes": 3, "buckets": 4},
        **{"stepwise": 6, "stepwise, donate": 3, "memory_limit": 6, "stepwise, memory_limit": 2},
    },
}
_COMPILED_SHARE = 0.07


@functools.cache
def _example_arguments(example):
    with jax.ensure_compile_time_eval():
        return [np.asarray(x) for x in example.arguments()]


def _varied_example(rule):
    """An example from the rule's declaration, with other values, and often other sizes or another dtype."""

    def piece(draw):
        example = draw.choice([rule.fires, rule.fires, rule.skips])
        given, reach = _example_arguments(example), draw.choice([0, 0.3, 0.7])
        vary = lambda n: draw.choice([n + 1, n + 3, n - 1, 2 * n, n // 2, 1]) if draw.chance(reach) else n
        sizes = {n: max(vary(n), 0) for n in sorted({n for x in given for n in x.shape})}
        dtypes = {"float32": draw.dtype() if draw.chance(0.5) else "float32"}
        dtypes["int32"] = draw.choice(["int32", "int32", "int8", "uint8", "uint32"])
        fresh = lambda x: draw.fresh([sizes[n] for n in x.shape], dtypes.get(x.dtype.name, x.dtype))
        return draw.unshared(example.function(*map(fresh, given)))

    piece.__name__ = f"example_of_{rule.name}"
    return piece


_PIECES, _WIDE_PIECES = all_pieces(), all_pieces(wide)
_EXAMPLES = [_varied_example(rule) for rule in builtin_rules() if rule.name != "tile_for_cache"]


def _weighted(rng, weights):
    return str(rng.choice(list(weights), p=np.array(list(weights.values())) / sum(weights.values())))


@dataclass(frozen=True)
class Trial:
    program: Program
    is_compiled: bool  # by `optimize` and XLA. Otherwise the rewritten jaxpr is interpreted in NumPy
    transformation: str
    is_inside: bool  # whether the transformation is inside `optimize`
    options: str
    has_extremes: bool  # in any argument: NaN and -0, and under "exact" infinities too
    is_x64: bool
    mutations: int

    @classmethod
    def random(cls, seed):
        rng = np.random.default_rng([seed, 1])
        is_compiled = bool(rng.random() < _COMPILED_SHARE)
        count = rng.choice([1, 2, 3, 4], p=[0.62, 0.26, 0.08, 0.04])
        pieces, most = [(_PIECES, 4), (_WIDE_PIECES, 1), (_EXAMPLES, 1)][rng.choice(3, p=[0.45, 0.25, 0.3])]
        program = Program.random(seed, pieces, count=min(count, most))
        scale = rng.choice([1, 1, 1, 2, 3, 8, 8, 32] if is_compiled else [1, 1, 1, 1, 2, 3])
        transformation, options = _weighted(rng, _TRANSFORMATIONS[is_compiled]), _weighted(rng, _OPTIONS[is_compiled])
        is_inside = transformation == "plain" or rng.random() < 0.6
        if options in ("shapes", "buckets"):  # the size of the batch is symbolic
            transformation, is_inside = "vmap", True
        has_extremes = program.numerics != "fast" and transformation not in DERIVATIVES and rng.random() < 0.4
        program = replace(program, scale=int(scale))
        is_x64, mutations = rng.random() < 0.05, int(rng.choice([0, 0, 0, 1, 1, 2, 3]))
        return cls(program, is_compiled, transformation, is_inside, options, has_extremes, is_x64, mutations)

    def smaller(self):
        simpler = [replace(self, options="default"), replace(self, has_extremes=False), replace(self, is_x64=False)]
        simpler.append(replace(self, mutations=max(self.mutations - 1, 0)))
        if self.options not in ("shapes", "buckets"):
            simpler.append(replace(self, transformation="plain", is_inside=True))
        programs = *self.program.smaller(), replace(self.program, scale=1)
        return [x for x in (*simpler, *(replace(self, program=x) for x in programs)) if x != self]

    def is_batched(self, place):
        """The first argument of a mapped function is, and about half of the others."""
        return self.transformation in _ROWS and (place == 0 or (self.program.seed >> place % 8) % 2 == 0)

    def traced(self):
        """The program as a jaxpr, and the arguments of its transformation."""
        rng, arguments = np.random.default_rng(self.program.seed), self.program.arguments()
        jaxpr = jax.make_jaxpr(self.program)(*arguments)
        for _ in range(self.mutations):
            jaxpr = with_inner_value(rng, jaxpr) if rng.random() < 0.2 else mutated(rng, jaxpr)
        return jaxpr, self._prepared(arguments)

    def _prepared(self, arguments):
        rng, is_exact = np.random.default_rng(self.program.seed), self.program.numerics == "exact"

        def spoiled(x):
            if jnp.issubdtype(x.dtype, jnp.floating):
                rare = rng.choice([np.nan, -0.0, *[np.inf, -np.inf, -0.0] * is_exact], x.shape).astype(x.dtype)
                return np.where(rng.random(x.shape) < rng.choice([0, 0.05, 1 / (x.size + 1)]), rare, x)
            return x

        rows = lambda x: np.stack(
            [np.roll(x, row) if x.ndim else x + x.dtype.type(row) for row in range(_ROWS[self.transformation])]
        )
        arguments = [rows(x) if self.is_batched(at) else x for at, x in enumerate(arguments)]
        return [spoiled(x) if self.has_extremes else x for x in arguments]

    def transformed(self, fun):
        def mapped(*args):
            batch = {at: x for at, x in enumerate(args) if self.is_batched(at)}
            on_row = lambda row: fun(*(row.get(at, x) for at, x in enumerate(args)))
            if self.transformation == "vmap":
                return jax.vmap(on_row)(batch)
            if self.transformation == "scan":
                return lax.map(on_row, batch)
            mesh = jax.make_mesh((2,), ("x",), axis_types=(AxisType.Auto,))
            on_shard = lambda shard: [y[None] for y in on_row({at: x[0] for at, x in shard.items()})]
            return jax.shard_map(on_shard, mesh=mesh, in_specs=P("x"), out_specs=P("x"))(batch)

        def differentiated(*args):
            loss, floats = loss_of(fun, args)
            if self.transformation == "grad":
                return jax.grad(loss)(floats)
            tangents = [x * x for x in floats]  # of the Hessian, the product with these is taken
            return jax.jvp(loss if self.transformation == "jvp" else jax.grad(loss), [floats], [tangents])

        return mapped if self.transformation in _ROWS else differentiated if self.transformation in DERIVATIVES else fun
