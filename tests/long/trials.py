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
from support import primitives

from jaxshape import compat
from jaxshape.compat.jaxprs import with_types_of
from jaxshape.rewrite.schedule import builtin_rules

DERIVATIVES = ("grad", "checkpoint", "jvp", "hessian")
_ROWS = {"vmap": 3, "scan": 3, "shard_map": 2}
# With their weights, by whether XLA compiles the program.
_TRANSFORMATIONS = {
    False: {"plain": 72, "grad": 8, "checkpoint": 1, "jvp": 4, "hessian": 2, "vmap": 12, "scan": 6, "shard_map": 4},
    True: {"plain": 60, "grad": 10, "checkpoint": 4, "jvp": 4, "hessian": 2, "vmap": 12, "scan": 6, "shard_map": 8},
}
_OPTIONS = {
    False: {"default": 55, "close calls": 25, "disable": 10, "small cache": 8, "memory_limit": 2},
    True: {
        **{"default": 57, "disable": 3, "rules": 2, "donate": 5, "check": 3, "tune": 1, "shapes": 3, "buckets": 4},
        **{"stepwise": 6, "stepwise, donate": 3, "memory_limit": 6, "stepwise, memory_limit": 2, "small cache": 5},
    },
}
_SCALES = {1: 66, 2: 16, 3: 16, 8: 1.5, 32: 0.5}  # XLA compiles all from 8 on, where it picks other kernels
_COMPILED_SHARE = 0.035  # of the others
_SETTINGS = {"": 87, "x64": 8, "older threefry": 2, "rbg": 2, "precision": 1}
_KIN = 4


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


# Random expressions have far more forms than the other pieces, so they are drawn more often.
_PIECES = [x for x in all_pieces() for _ in range(5 if x.__module__ in ("pieces.shapes", "pieces.contractions") else 1)]
_WIDE_PIECES = all_pieces(wide)
_EXAMPLES = [_varied_example(rule) for rule in builtin_rules()]


def _weighted(rng, weights):
    return str(rng.choice(list(weights), p=np.array(list(weights.values())) / sum(weights.values())))


def replayed(jaxpr):
    """As a function. Where that has 64-bit types, it turns them on for itself, or JAX would narrow its constants."""

    def function(*arguments):
        with with_types_of(jaxpr):
            return compat.call_jaxpr(jaxpr, *arguments)

    return function


@functools.lru_cache(1)
def _traced(program, is_x64):
    arguments = program.arguments()
    return jax.make_jaxpr(program)(*arguments), arguments


@dataclass(frozen=True)
class Trial:
    seed: int
    program: Program
    mutations: int
    is_compiled: bool  # by `optimize` and XLA. Otherwise the rewritten jaxpr is interpreted in NumPy
    numerics: str
    transformation: str
    is_inside: bool  # whether the transformation is inside `optimize`
    options: str
    has_extremes: bool  # in any argument: NaN and -0, and under "exact" infinities too
    is_x64: bool

    @classmethod
    def random(cls, seed):
        """Of `_KIN` seeds in a row, the first draws a program and the others mutate it, which spares tracing."""
        rng = np.random.default_rng([seed // _KIN, 1])
        pieces, most = [(_PIECES, 4), (_WIDE_PIECES, 1), (_EXAMPLES, 1)][rng.choice(3, p=[0.47, 0.23, 0.3])]
        count, scale = rng.choice([1, 2, 3, 4], p=[0.6, 0.3, 0.07, 0.03]), int(_weighted(rng, _SCALES))
        program = replace(Program.random(seed // _KIN, pieces, count=min(count, most)), scale=scale)
        program, is_x64 = replace(program, setting=_weighted(rng, _SETTINGS)), rng.random() < 0.05

        rng = np.random.default_rng([seed, 2])
        mutations = int(rng.choice([1, 1, 2, 3])) if seed % _KIN else 0
        is_compiled = scale >= 8 or rng.random() < _COMPILED_SHARE
        numerics = _weighted(rng, {"exact": 1, "real": 3, "fast": 1})
        transformation, options = _weighted(rng, _TRANSFORMATIONS[is_compiled]), _weighted(rng, _OPTIONS[is_compiled])
        is_inside = transformation == "plain" or rng.random() < 0.6
        is_inside |= transformation == "shard_map" and not is_compiled  # the interpreter enters no mesh
        if options in ("shapes", "buckets"):  # the size of the batch is symbolic
            transformation, is_inside = "vmap", True
        has_extremes = numerics != "fast" and transformation not in DERIVATIVES and rng.random() < 0.4
        mutations *= transformation != "shard_map"
        way = is_compiled, numerics, transformation, is_inside, options
        return cls(seed, program, mutations, *way, has_extremes, is_x64)

    def __str__(self):
        steps = ", ".join(f"{piece.__name__}:{seed}" for piece, seed, _ in self.program.steps)
        settings = (f"{name}={value}" for name, value in vars(self).items() if name != "program" and value)
        return f"{' '.join(settings)} scale={self.program.scale} setting={self.program.setting!r}: {steps}"

    def smaller(self):
        simpler = [replace(self, options="default"), replace(self, has_extremes=False), replace(self, is_x64=False)]
        simpler.append(replace(self, mutations=max(self.mutations - 1, 0)))
        if self.options not in ("shapes", "buckets"):
            simpler.append(replace(self, transformation="plain", is_inside=True))
        programs = *self.program.smaller(), replace(self.program, scale=1)
        return [x for x in (*simpler, *(replace(self, program=x) for x in programs)) if x != self]

    def is_batched(self, place):
        """The first argument of a mapped function is, and about half of the others."""
        return self.transformation in _ROWS and (place == 0 or (self.seed >> place % 8) % 2 == 0)

    def traced(self):
        """The function before its transformation, its jaxpr, and the arguments of the transformation."""
        rng, (jaxpr, arguments) = np.random.default_rng(self.seed), _traced(self.program, self.is_x64)
        for _ in range(self.mutations):
            jaxpr = with_inner_value(rng, jaxpr) if rng.random() < 0.2 else mutated(rng, jaxpr)
        # A jaxpr does not know the mesh of a `shard_map` that it was not traced in.
        function = self.program if self.transformation == "shard_map" else replayed(jaxpr)
        return function, jaxpr, self._prepared(arguments, jaxpr)

    def _prepared(self, arguments, jaxpr):
        rng, is_exact = np.random.default_rng(self.seed), self.numerics == "exact"
        # LAPACK does not divide by a pivot that is NaN, and what comes of that means nothing.
        has_extremes = self.has_extremes and (is_exact or "lu" not in primitives(jaxpr))

        def spoiled(x):
            if jnp.issubdtype(x.dtype, jnp.floating):
                rare = rng.choice([np.nan, -0.0, *[np.inf, -np.inf, -0.0] * is_exact], x.shape).astype(x.dtype)
                return np.where(rng.random(x.shape) < rng.choice([0, 0.05, 1 / (x.size + 1)]), rare, x)
            return x

        rows = lambda x: np.stack(
            [np.roll(x, row) if x.ndim else x + x.dtype.type(row) for row in range(_ROWS[self.transformation])]
        )
        arguments = [rows(x) if self.is_batched(at) else x for at, x in enumerate(arguments)]
        return [spoiled(x) if has_extremes else x for x in arguments]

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
            loss, floats = loss_of(jax.checkpoint(fun) if self.transformation == "checkpoint" else fun, args)
            if self.transformation in ("grad", "checkpoint"):
                return jax.grad(loss)(floats)
            tangents = [x * x for x in floats]  # of the Hessian, the product with these is taken
            return jax.jvp(loss if self.transformation == "jvp" else jax.grad(loss), [floats], [tangents])

        return mapped if self.transformation in _ROWS else differentiated if self.transformation in DERIVATIVES else fun
