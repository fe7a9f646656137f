"""Guards that only save time: a rule does not start its analysis on a program that has nothing for it."""

from unittest import mock

import jax.numpy as jnp
import pytest
from jax import lax
from support import fired


def _short_scan(x):
    return lax.scan(lambda h, x: (jnp.tanh(h + x), None), 0.0, x)[0]


@pytest.mark.parametrize(
    ("rule", "analysis"),
    [
        ("roll_python_loop", "passes.reroll.rule.as_traced"),
        ("narrow_to_used_rows", "passes.narrowing._demands"),
        ("stack_factors_of_residuals", "passes.loops.residuals.Editor"),
        ("pack_carries", "passes.loops.packing.forms"),
        ("split_joined_product", "passes.loops.batching.filterfalse"),
        ("tile_for_cache", "memory.tiling.Candidate"),
    ],
)
def test_a_small_program_is_not_analysed(rule, analysis):
    with mock.patch(f"jaxshape.{analysis}", side_effect=AssertionError):
        assert rule not in fired(lambda x: _short_scan(x), jnp.ones(3))
