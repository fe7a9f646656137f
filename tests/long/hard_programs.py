"""What a seed stands for in the accuracy run: one piece, a transformation of it, and arguments of any kind."""

import functools

import hard_data
import jax
import jax.numpy as jnp
import numpy as np
from generator import Draw, Program, all_pieces
from interpreter import Interpreter
from jax import lax
from pieces import contractions, hard
from pieces.wide import systems
from trials import _varied_example, _weighted

from jaxshape.rewrite.schedule import builtin_rules

_SMALL = [x for x in all_pieces() if x.__module__ == contractions.__name__]  # these run at larger sizes
_GROUPS = {
    "hard": [x for x in all_pieces(hard) for _ in range({"applied": 6, "reduced": 3}.get(x.__name__, 1))],
    "scaled": _SMALL,
    "examples": [_varied_example(rule) for rule in builtin_rules() if rule.numerics == "real"],
    "others": [x for x in all_pieces() if x not in _SMALL] + [systems.structured_system] * 8,
}
_SHARES = {"hard": 70, "scaled": 8, "examples": 14, "others": 8}
_TRANSFORMATIONS = {"plain": 64, "grad": 16, "vmap": 10, "scan": 10}
_ROWS = 3


class HardDraw(Draw):
    """Its floats are `float32` or `complex64`. Their values are drawn later, so that one trace serves all data."""

    def __init__(self, program, arguments=None):
        super().__init__(program, arguments)
        self.fitted = {}  # for the place of each target among the arguments, what is fitted to it
        self._dtype = self.choice(["float32"] * 15 + ["complex64"])

    def dtype(self, allowed=("float32", "complex64")):
        return self._dtype if self._dtype in allowed else "float32" if "float32" in allowed else allowed[0]

    def fresh(self, shape, dtype="float32", special=False):
        if jnp.issubdtype(dtype, jnp.inexact):
            return self.argument(np.zeros(shape, dtype))
        return super().fresh(shape, dtype)

    def near(self, value):
        """A new argument, which near a fit is close to `value`."""
        self.fitted[len(self.arguments)] = value
        return self.fresh(value.shape, value.dtype)


class HardProgram:
    def __init__(self, seed):
        rng = np.random.default_rng([seed, 3])
        self.seed, group = seed, _weighted(rng, _SHARES)
        self.piece, self.transformation = rng.choice(_GROUPS[group]), _weighted(rng, _TRANSFORMATIONS)
        self._program = Program(seed, ((self.piece, seed, True),), scale=8 if group == "scaled" else 1)

    def __str__(self):
        return f"seed {self.seed}: {self.transformation} {self.piece.__name__}"

    @functools.cached_property
    def _drawn(self):
        draw = HardDraw(self._program)
        jax.eval_shape(lambda: self._program._run(draw))
        return [np.asarray(x, jax.typeof(x).dtype) for x in draw.drawn], list(draw.fitted)

    def _run(self, *arguments):
        return self._program._run(HardDraw(self._program, arguments))

    @functools.cached_property
    def _fitted(self):
        def fitted(*arguments):
            self._program._run(draw := HardDraw(self._program, arguments))
            return list(draw.fitted.values())

        return jax.make_jaxpr(fitted)(*self._drawn[0])

    def _is_chosen(self, place):
        """For a batch axis or a derivative: the first argument, and about a third of the others."""
        return place == 0 or self.seed // 3**place % 3 == 0

    def _with_rows(self, arguments):
        """The rows of a batch are equal, so that an easy one cannot hide the error of a hard one."""
        is_mapped = self.transformation in ("vmap", "scan")
        return [np.stack([x] * _ROWS) if is_mapped and self._is_chosen(at) else x for at, x in enumerate(arguments)]

    def types(self):
        return self._with_rows(self._drawn[0])

    def arguments(self, kind):
        (drawn, targets), shared = self._drawn, hard_data.Shared([self.seed, hard_data.KINDS.index(kind)])
        arguments = [hard_data.like(x, kind, shared) for x in drawn]
        if targets and kind is hard_data.near_a_fit:
            for place, x in zip(targets, Interpreter(is_wide=True)(self._fitted, *arguments), strict=True):
                arguments[place] = (x * (1 + shared.gap * shared.noise(x.shape))).astype(drawn[place].dtype)
        return self._with_rows(arguments)

    def __call__(self, *arguments):
        if self.transformation == "plain":
            return self._run(*arguments)
        chosen = {at: x for at, x in enumerate(arguments) if self._is_chosen(at)}
        run = lambda chosen: self._run(*(chosen.get(at, x) for at, x in enumerate(arguments)))
        if self.transformation != "grad":
            return jax.vmap(run)(chosen) if self.transformation == "vmap" else lax.map(run, chosen)
        is_float = lambda x: jnp.issubdtype(x.dtype, jnp.inexact)
        power = lambda y: y * y if self.seed % 2 else y
        loss = lambda chosen: sum((power(y.real).sum() for y in run(chosen) if is_float(y)), 0.0)
        return list(jax.grad(loss)({at: x for at, x in chosen.items() if is_float(x)}).values())
