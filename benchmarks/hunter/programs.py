"""What a seed stands for in the hunt for slowdowns: a function and its arguments, at real sizes."""

import math
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

sys.path[:0] = [str(Path(__file__).parents[2] / folder) for folder in ("tests", "tests/long")]

import hard_data
from generator import Program, all_pieces
from hard_programs import HardProgram

from jaxshape.rewrite.schedule import builtin_rules

_RULES = [rule for rule in builtin_rules() if rule.gain != "none" and rule.numerics != "fast" and rule.fires]
_PIECES = all_pieces()
_SHORT = 9  # an axis up to this size stands for coordinates, taps or classes, and stays short
_MAX_ELEMENTS = 2**22  # of an argument

# Each takes an argument, and returns the array that is stored in its place and the operations that restore its shape.
_BEFORE = {
    "given": lambda x: (x, lambda y: y),
    "tanh": lambda x: (x, jnp.tanh),
    "scaled": lambda x: (x, lambda y: 0.5 * y + 0.25),
    "transposed": lambda x: (np.ascontiguousarray(x.T), jnp.transpose),
    "sliced": lambda x: (np.concatenate([x[..., :1], x], -1), lambda y: y[..., 1:]),
    "centred": lambda x: (x, lambda y: y - y.mean()),
}
_AFTER = {
    "returned": lambda y: y,
    "tanh": jnp.tanh,
    "squares": lambda y: (y * y).sum(),
    "column sums": lambda y: y.sum(0) if y.ndim else y,
    "softmax": lambda y: jax.nn.softmax(y) if y.ndim else y,
    "transposed": lambda y: 2 * y.T,
    "product": lambda y: y @ jnp.cos(jnp.arange(y.shape[-1] * 8.0).reshape(-1, 8)) if y.ndim else y,
}
_TRANSFORMATIONS = ["plain"] * 3 + ["grad", "grad", "vmap", "scan"]


@dataclass(frozen=True)
class Prey:
    description: str
    function: Any
    arguments: list[Any]


def draw(seed):
    """Most seeds give a rule's example between other operations. The rest give the random programs of the tests."""
    rng = np.random.default_rng([seed, 7])
    kind = rng.choice([_example, _pieces, _structured], p=[0.65, 0.2, 0.15])
    return kind(seed, rng)


def _structured(seed, rng):
    program = HardProgram(seed)
    return Prey(f"{program.transformation} {program.piece.__name__}", program, program.arguments(hard_data.ordinary))


def _pieces(seed, rng):
    program = replace(Program.random(seed, _PIECES, count=rng.integers(1, 3)), scale=int(rng.choice([8, 16, 32, 64])))
    names = ", ".join(piece.__name__ for piece, _, _ in program.steps)
    return _transformed(Prey(f"{names} at scale {program.scale}", program, program.arguments()), rng)


def _example(seed, rng):
    rule, before, after = (_pick(rng, x) for x in (_RULES, [*_BEFORE, "given"], [*_AFTER, "returned"]))
    given = _resized([np.asarray(x) for x in rule.fires.arguments()], rng)
    stored, restores = zip(*(_BEFORE[before if _is_float(x) and x.ndim else "given"](x) for x in given), strict=True)

    def function(*arguments):
        results = rule.fires.function(*(restore(x) for restore, x in zip(restores, arguments, strict=True)))
        return [_AFTER[after](y) if _is_float(y) else y for y in jax.tree.leaves(results)]

    return _transformed(Prey(f"{before} -> {rule.name} -> {after}", function, list(stored)), rng)


def _resized(arguments, rng):
    """Other arguments, with each size changed alike wherever it stands."""
    old = sorted({n for x in arguments for n in x.shape})
    grown = lambda n: round(n * 2 ** rng.uniform(-1, 4))
    near = lambda n: n + int(rng.choice([0, 0, 1, 2])) * (n > 1)
    has_long_axis = max(old, default=0) > _SHORT
    sizes = {n: near(n) if n <= _SHORT and (has_long_axis or n == 1) else grown(n) for n in old}
    rounded = lambda size: 2 ** round(math.log2(size)) if size > _SHORT and rng.random() < 0.5 else size
    sizes = {n: rounded(size) for n, size in sizes.items()}
    shapes = [[sizes[n] for n in x.shape] for x in arguments]
    if max(map(math.prod, shapes), default=0) > _MAX_ELEMENTS:
        return _resized(arguments, rng)
    return [_like(x, shape, rng) for x, shape in zip(arguments, shapes, strict=True)]


def _like(x, shape, rng):
    if not _is_float(x):
        return rng.choice(x.ravel(), shape)
    values = rng.standard_normal(shape) / math.sqrt(shape[-1] if len(shape) > 1 else 1)
    return np.asarray(values, x.dtype)


def _transformed(prey, rng):
    how, function, arguments = _pick(rng, _TRANSFORMATIONS), prey.function, prey.arguments
    if how == "grad":
        loss = lambda *xs: sum((jnp.sum(y.real**2) for y in jax.tree.leaves(function(*xs)) if _is_float(y)), 0.0)
        floats = tuple(place for place, x in enumerate(arguments) if _is_float(x))
        return Prey(f"grad of {prey.description}", jax.grad(loss, floats), arguments)
    if how == "plain" or not arguments:
        return prey
    rows = int(min(rng.choice([4, 16, 64]), max(_MAX_ELEMENTS // max(arguments[0].size, 1), 2)))
    batch = np.stack([np.roll(arguments[0], row) for row in range(rows)]).reshape(rows, *arguments[0].shape)
    mapper = (lambda f, xs: jax.vmap(f)(xs)) if how == "vmap" else lax.map
    mapped = lambda xs, *others: mapper(lambda x: function(x, *others), xs)
    return Prey(f"{how} of {prey.description}", mapped, [batch, *arguments[1:]])


def _pick(rng, choices):
    return choices[rng.integers(len(choices))]


def _is_float(x):
    return jnp.issubdtype(x.dtype, jnp.inexact)
