"""Inlines the calls whose meaning is settled once the options and the platform are known."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxshape import compat
from jaxshape.compat.calls import optimized_p
from jaxshape.compat.loops import branch_platforms
from jaxshape.rewrite.options import Options
from jaxshape.rewrite.values import Operation
from jaxshape.rules.tidy import tidying_rule


def _inner(x: Any, options: Options) -> Any:
    jaxpr, _ = compat.trace(lambda x: [jnp.sin(x)], [jax.typeof(x)])
    return optimized_p.bind(x, call_jaxpr=jaxpr, options=options)


@tidying_rule(
    optimized_p,
    family="calls",
    fires=(lambda x: _inner(x, Options("fast")), "f32[3]"),
    skips=(lambda x: _inner(x, Options(disable=frozenset(["calls"]))), "f32[3]"),
)
def absorb_inner_optimize(call: Operation) -> Any:
    """Inlines an optimized function that another one calls, so that the outer one sees the whole program."""
    if not call.context.options.covers(call.options):
        return "the inner function has options that the outer one lacks, so it is rewritten by itself"
    return call.inline(call.call_jaxpr, call.inputs)


@tidying_rule(
    lax.cond_p,
    family="calls",
    fires=(jnp.diagonal, "f32[3, 3]"),
    skips=(lambda p, x: lax.cond(p, jnp.sin, jnp.cos, x), "bool[]", "f32[3]"),
)
def choose_platform_branch(cond: Operation) -> Any:
    """Replaces `lax.platform_dependent` by its branch for this platform."""
    choices, platform = branch_platforms(cond.params), cond.context.model.platform
    if choices and platform != "any":
        for branch, platforms in zip(cond.branches, choices, strict=True):
            if platforms is None or platform in platforms:
                return cond.inline(branch, cond.inputs[1:])
