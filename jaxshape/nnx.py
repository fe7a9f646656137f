"""`optimize` for Flax NNX."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax

from jaxshape.api import entry
from jaxshape.api.libraries import Inner, in_place_of_jit
from jaxshape.api.options import parse
from jaxshape.system.imports import unavailable_library
from jaxshape.tools.measure.call import JIT_KEYWORDS

__all__ = ["optimize"]


def optimize(fun: Callable[..., Any] | None = None, /, **keywords: Any) -> Any:
    """Stands in for `nnx.jit`: models, random streams and optimizers among the arguments mutate as they do there.

    It takes the keywords of `nnx.jit` and those of `jaxshape.optimize`.
    """
    try:
        from flax import nnx
    except Exception as error:
        if reason := unavailable_library(error):
            remedy = f"Install a Flax that supports jax {jax.__version__}, or a JAX that your Flax supports."
            raise ImportError(f"jaxshape.nnx.optimize needs flax.nnx, but {reason}. {remedy}") from error
        raise

    known = tuple(inspect.signature(nnx.jit).parameters)[1:]
    parse(keywords, others=(*known, *JIT_KEYWORDS))
    if fun is None:
        return functools.partial(optimize, **keywords)
    theirs = {name: value for name, value in keywords.items() if name in known}
    ours = {name: value for name, value in keywords.items() if name not in known}
    with in_place_of_jit(lambda pure, **jit_keywords: Inner(entry.optimize(pure, **jit_keywords, **ours))):
        return nnx.jit(fun, **theirs)
