"""Composites: primitives of our own, each of which stands for several of JAX's, as `solve` does."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxshape import compat
from jaxshape.compat import Aval, ClosedJaxpr, Primitive
from jaxshape.compat.lowering import lower_in_place, register_lowering

COMPOSITES: dict[Primitive, Callable[..., Any]] = {}


def composite(name: str, function: Callable[..., Any], types: Callable[..., Any], **attributes: Any) -> Primitive:
    """Returns a primitive that runs and lowers as `function(*operands, **params)`, with results of these `types`."""
    primitive = Primitive(name)
    vars(primitive).update(attributes)
    primitive.def_impl(lambda *operands, **params: function(*map(jnp.asarray, operands), **params))
    primitive.def_abstract_eval(types)
    COMPOSITES[primitive] = function

    def lower(ctx: Any, *operands: Any, **params: Any) -> Any:
        return lower_in_place(ctx, expansion(primitive, ctx.avals_in, params), operands, is_rewritten=False)

    register_lowering(primitive, lower, cacheable=False)
    return primitive


def expansion(primitive: Primitive, avals: Sequence[Aval], params: Mapping[str, Any]) -> ClosedJaxpr:
    """Returns the JAX operations that a composite stands for, on operands of these types."""
    function = functools.partial(COMPOSITES[primitive], **params)
    return compat.expanded(compat.trace(lambda *operands: jax.tree.leaves(function(*operands)), avals)[0])
