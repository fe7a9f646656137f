"""Random programs with symbolic sizes give the results of plain JAX at every size, in buckets too.

A program is a chain of steps. A step chooses by rank alone, never by size, and works on empty arrays.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export, lax
from oracle import assert_agree

import jaxshape
from jaxshape import compat
from jaxshape.compat import specialize
from jaxshape.rewrite.schedule import builtin_rules

pytestmark = pytest.mark.filterwarnings("error::jaxshape.OptimizationWarning")


def along(x, axis, index):
    return x[(slice(None),) * axis + (index,)]


def pad_along(x, axis, widths):
    return lax.pad(x, 0.5, [widths if a == axis else (0, 0, 0) for a in range(x.ndim)])


def grown(x, axis):
    return pad_along(x, axis, (0, 1, 0))


def running_scan(x, axis):
    rows = jnp.moveaxis(x, axis, 0)
    return lax.scan(lambda c, row: (c / 2 + row,) * 2, jnp.zeros(rows.shape[1:]), rows, reverse=axis > 0)[1]


STEPS = [
    lambda x, axis: along(x, axis, slice(1, None)),  # of size 0 when the variable is 1
    lambda x, axis: along(x, axis, slice(None, None, 2)),
    lambda x, axis: along(grown(x, axis), axis, -1),
    lambda x, axis: lax.slice_in_dim(jnp.concatenate([x, 2 * x], axis), x.shape[axis], None, axis=axis),
    lambda x, axis: jnp.concatenate([x, along(x, axis, slice(1, None)), -x], axis),
    lambda x, axis: lax.split(jnp.concatenate([x, -x], axis), (x.shape[axis],) * 2, axis)[1],
    lambda x, axis: jnp.flip(x, axis),
    lambda x, axis: jnp.moveaxis(x, axis, -1),
    lambda x, axis: x.reshape(x.size),
    lambda x, axis: x.reshape(x.shape[::-1]),
    lambda x, axis: pad_along(x, axis, (2, 1, 0)),
    lambda x, axis: pad_along(x, axis, (x.shape[axis], 0, 0)),
    lambda x, axis: jnp.repeat(jnp.expand_dims(x, axis), 2, axis),
    lambda x, axis: jnp.broadcast_to(x, (x.shape[axis], *x.shape)),
    lambda x, axis: jnp.sin(x) / jnp.where(x == 0, 1, jnp.sign(x)),
    lambda x, axis: jnp.log(jnp.abs(x) + (jnp.arange(x.size).reshape(x.shape) < x.size)),  # -inf in the padding
    lambda x, axis: x.sum(axis),
    lambda x, axis: x.max(axis, initial=-1.0),
    lambda x, axis: x - grown(x, axis).mean(axis, keepdims=True),
    lambda x, axis: grown(x, axis).var(axis),
    lambda x, axis: jax.nn.softmax(grown(x, axis), axis),
    lambda x, axis: jnp.tanh(jnp.tensordot(x, x, ([axis], [axis]))) if x.ndim < 3 else x * x.shape[axis],
    lambda x, axis: lax.cumsum(x, axis, reverse=True),
    lambda x, axis: jnp.sort(x, axis),
    lambda x, axis: jnp.take(grown(x, axis), np.array([0, -1, 3]), axis, mode="clip"),
    running_scan,
]


def random_program(seed):
    def program(x):
        rng, results = np.random.default_rng(seed), []
        for _ in range(rng.integers(3, 7)):
            x = jnp.atleast_1d(x if x.ndim < 4 else x.sum(0))
            x = STEPS[rng.integers(len(STEPS))](x, int(rng.integers(x.ndim)))
            results += [x] * (rng.random() < 0.3)
        return [*results, x]

    return program


def argument(n, m):
    return np.random.default_rng(n).standard_normal((n, m), np.float32)


def with_gradient(program):
    return lambda x: (program(x), jax.grad(lambda x: sum(jnp.sin(y).sum() for y in program(x)))(x))


@pytest.mark.parametrize("seed", range(8))
def test_rewrites_of_symbolic_programs_hold_at_every_size(seed):
    program = random_program(seed)
    symbolic = jax.ShapeDtypeStruct(export.symbolic_shape("n, m"), np.float32)
    after = jaxshape.explain(jaxshape.optimize(program, strict=True), symbolic).after
    for n, m in ((1, 1), (3, 2)):
        got = jax.jit(lambda x: specialize.run_at(after, dict(zip("nm", x.shape, strict=True)), [x]))(argument(n, m))
        assert_agree(got, jax.jit(program)(argument(n, m)))


@pytest.mark.parametrize("seed", range(100, 105))
def test_bucketed_programs_hold_around_a_bucket(seed):
    program = with_gradient(random_program(seed)) if seed % 2 else random_program(seed)
    optimized = jaxshape.optimize(program, strict=True, shapes=("n, m",), buckets={"n": (4, 7), "m": (3,)})
    for n, m in ((1, 1), (3, 3), (4, 2), (5, 2)):
        assert_agree(optimized(argument(n, m)), jax.jit(program)(argument(n, m)))


def test_no_rule_stumbles_over_a_symbolic_size():
    scope, tried = export.SymbolicScope(), 0
    symbolic = lambda size: export.symbolic_shape(f"n{size}", scope=scope)[0] if size > 1 else size
    abstract = lambda x: jax.ShapeDtypeStruct(tuple(map(symbolic, np.shape(x))), jax.typeof(x).dtype)
    for rule in builtin_rules():
        example, types = rule.fires, jax.tree.map(abstract, rule.fires.arguments())
        try:
            wanted = compat.expanded(jax.make_jaxpr(example.function)(*types)).out_avals
        except Exception:  # the example itself needs its sizes
            continue
        optimized = jaxshape.optimize(example.function, strict=True, numerics=rule.numerics, **example.options)
        assert jaxshape.explain(optimized, *types).after.out_avals == wanted, rule.name
        tried += 1
    assert tried > len(builtin_rules()) / 3
