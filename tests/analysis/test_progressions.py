"""What is known of an array that counts must be what NumPy computes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxshape.analysis.progressions import progression
from jaxshape.ir.builder import from_jaxpr


def _found(rearrange):
    grid = lambda: 10 * lax.broadcasted_iota(int, (4, 1, 6), 0) + lax.broadcasted_iota(int, (4, 1, 6), 2) + 3
    return progression(from_jaxpr(jax.make_jaxpr(lambda: rearrange(grid()))()).outputs[0])


@pytest.mark.parametrize(
    "rearrange",
    [lambda x: -x, lambda x: x[::-1], lambda x: x[1:3, :, 1::2], lambda x: x[2, 0, ::-1], lambda x: x.reshape(1, 4, 6)],
)
def test_a_rearranged_progression(rearrange):
    want = rearrange(10 * np.arange(4)[:, None, None] + np.arange(6) + 3)
    start, steps = _found(rearrange)
    np.testing.assert_array_equal(start + np.tensordot(steps, np.indices(want.shape), 1), want)


@pytest.mark.parametrize(
    "rearrange", [jnp.ravel, lambda x: lax.reshape(x, (4, 6), (2, 1, 0)), lambda x: -x.astype(jnp.uint32)]
)
def test_what_no_longer_counts(rearrange):
    assert _found(rearrange) is None
