"""`explain`: what `optimize` would do to a function, without running it."""

from collections.abc import Callable
from typing import Any

import jax

from jaxshape import pipeline
from jaxshape.api.options import parse
from jaxshape.api.transform import unwrap
from jaxshape.ir import compat
from jaxshape.ir.compat_calls import default_machine
from jaxshape.report.report import Report

_jit = jax.jit  # `jaxshape run` puts `optimize` in its place


def explain(fun: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """What is rewritten in `fun` for these arguments, where in the source, and what was declined and why.

    Arguments may be `jax.ShapeDtypeStruct`s. An optimized `fun` brings its options.
    """
    plain, keywords = unwrap(fun)
    options, jit_keywords = parse(keywords)
    traced = _jit(plain, **jit_keywords).trace(*args, **kwargs)
    return Report(compat.function_name(plain), pipeline.rewrite(traced.jaxpr, options, default_machine()))
