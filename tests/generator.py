"""Random programs. A program is a list of pieces, each with a seed, that feed on each other's values.

A piece is a public function of a module in `pieces/`. It takes a `Draw` and returns the values that it made.
It runs once on real arrays, which gives the arguments and the expected results, and again under each trace.
"""

import contextlib
import importlib
import inspect
import math
import pkgutil
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
import pieces

FLOATS = ("float32", "float32", "float32", "float16", "bfloat16", "complex64")
INTEGERS = ("int32", "int32", "int8", "uint8", "uint32", "int16")
_WIDER = {"float32": "float64", "complex64": "complex128", "int32": "int64"}
MAX_ELEMENTS = 2**21
SIZES = (0, 1, 1, 2, 3, 3, 4, 4, 5, 7, 8, 8)
# What a function may choose for a part of itself. It is rewritten later, under other settings.
SETTINGS = {
    "x64": lambda: jax.enable_x64(True),
    "older threefry": lambda: jax.threefry_partitionable(False),
    "rbg": lambda: jax.default_prng_impl("rbg"),
    "precision": lambda: jax.default_matmul_precision("highest"),
}


def all_pieces(package=pieces):
    modules = [importlib.import_module(x.name) for x in pkgutil.iter_modules(package.__path__, f"{package.__name__}.")]
    return [
        function
        for module in modules
        for name, function in inspect.getmembers(module, inspect.isfunction)
        if function.__module__ == module.__name__ and not name.startswith("_")
    ]


class Draw:
    """The choices of one run of a program."""

    def __init__(self, program, arguments=None):
        self.program, self.values, self.arguments = program, [], []
        self.drawn = []  # the arguments as they were drawn, which under a trace are not tracers
        self._given = None if arguments is None else iter(arguments)
        self.rng = np.random.default_rng(program.seed)
        self._dtype = self.choice(["float32"] * 8 + [*FLOATS, *INTEGERS, "bool"])

    def choice(self, options):
        return options[self.rng.integers(len(options))]

    def chance(self, probability):
        return self.rng.random() < probability

    def size(self, sizes=SIZES):
        size = self.choice(sizes)
        return size * self.program.scale if size > 1 else size

    def shape(self, ranks=(0, 1, 2, 2, 3)):
        return tuple(self.size() for _ in range(self.choice(ranks)))

    def dtype(self, allowed=(*FLOATS, *INTEGERS)):
        """Mostly one for the whole program, so that values get shared."""
        return self._dtype if self._dtype in allowed and self.chance(0.9) else self.choice(allowed)

    def _widened(self, dtype):
        """Where JAX has 64-bit types, three programs in four use them in place of the 32-bit ones."""
        name = jnp.dtype(dtype).name
        return jnp.dtype(_WIDER.get(name, name) if jax.config.jax_enable_x64 and self.program.seed % 4 else name)

    def argument(self, value):
        """A new argument of the program, with this value."""
        self.drawn.append(value)
        self.arguments.append(jnp.asarray(value) if self._given is None else next(self._given))
        given, dtype = self.arguments[-1], jax.typeof(value).dtype
        return given if given.dtype == dtype else given.astype(dtype)  # it came from outside a local `enable_x64`

    def fresh(self, shape, dtype="float32", special=False):
        """A new argument: halves from -2 to 2, so that ties are common and short sums of products are exact.

        With `special`, it may hold NaNs, infinities, signed zeros and the extremes of integers.
        Use it for what is not continuous, where a rounding in an earlier piece would look like a fault.
        """
        if math.prod(shape) > MAX_ELEMENTS:
            raise MemoryError(f"An argument of shape {shape} is too large to test.")
        dtype = self._widened(dtype)
        values = self.rng.integers(-4, 5, shape)
        if jnp.issubdtype(dtype, jnp.inexact):
            values = values / 2 + (1j * self.rng.integers(-2, 3, shape) if dtype.kind == "c" else 0)
            extremes = [np.nan, np.inf, -np.inf, -0.0]
        elif dtype.kind == "b":
            values, extremes = values > 0, [True]
        else:
            values = abs(values) if dtype.kind == "u" else values
            extremes = [np.iinfo(dtype).min, np.iinfo(dtype).max]
        values = np.asarray(values).astype(dtype)
        if special and self.chance(0.5):
            rare = np.asarray(extremes).astype(dtype)[self.rng.integers(len(extremes), size=shape)]
            values = np.where(self.rng.random(shape) < 0.1, rare, values)
        return self.argument(values)

    def array(self, shape, dtype="float32"):
        """A value of this type: often one that the program has already."""
        known = [x for x in self.values if x.shape == tuple(shape) and x.dtype == self._widened(dtype)]
        if not known or self.chance(0.3):
            self.values.append(self.fresh(shape, dtype))
            return self.values[-1]
        return self.choice(known)

    def any_array(self, ranks=(0, 1, 2, 2, 3), dtypes=(*FLOATS, *INTEGERS)):
        known = [x for x in self.values if x.ndim in ranks and x.dtype.name in dtypes and x.size <= 4096]
        return self.choice(known) if known and self.chance(0.8) else self.array(self.shape(ranks), self.dtype(dtypes))

    def unshared(self, value):
        """Marks a result that later pieces must not read, such as one that may hold NaN."""
        return _Unshared(value)


def _narrowed(x):
    return x.astype(x.dtype.kind + str(x.dtype.itemsize // 2)) if x.dtype.name in ("uint64", *_WIDER.values()) else x


@dataclass
class _Unshared:
    value: object


@dataclass(frozen=True)
class Program:
    seed: int
    steps: tuple  # of (piece, seed, whether its results are returned)
    numerics: str = "real"
    scale: int = 1  # of the sizes that pieces leave to `Draw`
    setting: str = ""  # of `SETTINGS`, for the first step

    @classmethod
    def random(cls, seed, choices, first=None, count=None):
        rng = np.random.default_rng(seed)
        chosen = [choices[rng.integers(len(choices))] for _ in range(count or rng.integers(1, 5))]
        chosen[rng.integers(len(chosen))] = first or chosen[0]
        steps = [(piece, int(rng.integers(2**31)), piece is first or rng.random() < 0.5) for piece in chosen]
        return cls(seed, tuple(steps), str(rng.choice(["exact", "real", "real", "real", "fast"])))

    def __repr__(self):
        steps = ", ".join(f"{piece.__name__}:{seed}" for piece, seed, _ in self.steps)
        return f"program {self.seed} ({self.numerics}, scale {self.scale}): {steps}"

    def __call__(self, *arguments):
        return self._run(Draw(self, arguments))

    def sample(self):
        """Arguments, and the results of op-by-op JAX for them."""
        draw = Draw(self)
        results = self._run(draw)
        return draw.arguments, results

    def arguments(self):
        """Those of `sample` as NumPy arrays, without running an operation."""
        draw = Draw(self)
        jax.eval_shape(lambda: self._run(draw))
        return [np.asarray(x, jax.typeof(x).dtype) for x in draw.drawn]

    def smaller(self):
        """The programs with one step less, or without the setting."""
        cuts = range(len(self.steps)) if len(self.steps) > 1 else ()
        shorter = [replace(self, steps=self.steps[:at] + self.steps[at + 1 :]) for at in cuts]
        return [*shorter, replace(self, setting="")] if self.setting else shorter

    def _run(self, draw):
        outputs = []
        for place, (piece, seed, is_returned) in enumerate(self.steps):
            draw.rng = np.random.default_rng(seed)
            narrowed = _narrowed if self.setting == "x64" and not jax.config.jax_enable_x64 else lambda x: x
            with SETTINGS[self.setting]() if self.setting and not place else contextlib.nullcontext():
                made = piece(draw)
                is_shared = not isinstance(made, _Unshared)
                results = [narrowed(jnp.asarray(x)) for x in jax.tree.leaves(made if is_shared else made.value)]
            draw.values += results if is_shared else []
            if is_returned or not is_shared or place == len(self.steps) - 1:
                outputs += results
        return outputs
