"""Branches, and the selects that `vmap` turns them into."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxshape.analysis.constants import uniform_value
from jaxshape.passes.loops.carries import EARLY_AND_MAIN
from jaxshape.rewrite.rule import rule
from jaxshape.rewrite.values import Value


def _per_example(x: Any, w: Any) -> Any:
    return jax.vmap(lambda x: lax.cond(x[0] > 0, lambda: x @ w, lambda: x))(x)


@rule(
    lax.select_n_p,
    numerics="exact",
    gain="none",
    stage=EARLY_AND_MAIN,
    fires=(_per_example, "f32[4, 3]", "f32[3, 3]"),
    skips=(lambda x: jnp.where(x > 0, x, -x), "f32[4]"),
)
def drop_settled_select(x: Value) -> Any:
    """A choice that is known, or between equal values, is none.

    `vmap` of `cond` puts one on each operand, which hides that the shared ones are copies of one array.
    """
    which, *cases = x.inputs
    if all(case is cases[0] for case in cases):
        return cases[0]
    if (choice := uniform_value(which)) is not None and 0 <= choice < len(cases):
        return cases[int(choice)]
