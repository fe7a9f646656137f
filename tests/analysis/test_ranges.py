"""Value ranges hold for every input, and are as tight as the rules need."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxshape.analysis.evaluation import known_array
from jaxshape.analysis.folding import known_value
from jaxshape.analysis.ranges import value_range
from jaxshape.ir.builder import from_jaxpr

EVERY_INT8 = np.arange(-128, 128, dtype=np.int8)


def output(fun, x=EVERY_INT8):
    return from_jaxpr(jax.make_jaxpr(fun)(x)).outputs[0]


@pytest.mark.parametrize(
    ("fun", "bounds"),
    [
        (lambda x: x.astype("int32") * 3 - 1, (-385, 380)),
        (lambda x: x + 1, (-128, 127)),
        (lambda x: x % 10, (0, 9)),
        (lambda x: x & 15, (0, 15)),
        (lambda x: jnp.clip(x, -2, 5), (-2, 5)),
        (lambda x: jnp.where(x > 0, 1, -1), (-1, 1)),
        (lambda x: jnp.argmax(x)[None], (0, 255)),
        (lambda x: jnp.cumsum(x > 0), (0, 256)),
        (lambda x: x.astype("uint8"), (0, 255)),
        (lambda x: jnp.abs(x), (-128, 127)),
        (lambda x: x * 0.5, None),
    ],
)
def test_known_ranges(fun, bounds):
    assert value_range(output(fun)) == bounds


def test_ranges_hold_for_every_pair_of_values():
    binary = [lax.add, lax.sub, lax.mul, lax.div, lax.rem, lax.max, lax.bitwise_and, lax.bitwise_or, lax.bitwise_xor]
    binary += [lax.shift_right_logical, lax.shift_right_arithmetic, lambda a, b: lax.clamp(a, b, -a), jnp.mod]
    intervals = [(-128, 127), (-9, -2), (-3, 11), (0, 70), (1, 12)]
    for operation, a, b in itertools.product(binary, intervals, intervals):
        fun = lambda x: operation(*jnp.broadcast_arrays(jnp.clip(x, *a)[:, None], jnp.clip(x, *b)))  # noqa: B023
        low, high = value_range(output(fun))
        values = np.asarray(fun(EVERY_INT8))
        assert low <= values.min() and values.max() <= high, (operation, a, b)


def test_a_known_index_wraps_around_and_comes_from_no_float():
    assert known_value(output(lambda x: jnp.array([100, 1], "int8")[::-1] * 3)).tolist() == [3, 44]
    assert known_value(output(lambda x: (jnp.arange(3.0) / 3 * 3).astype(int))) is None


def test_only_what_depends_on_no_argument_is_known():
    np.testing.assert_array_equal(known_array(output(lambda x: jnp.tril_indices(3)[1])), [0, 0, 1, 0, 1, 2])
    assert known_array(output(lambda x: x * 0)) is None
    assert known_array(output(lambda x: lax.rng_uniform(0.0, 1.0, (2,)))) is None
