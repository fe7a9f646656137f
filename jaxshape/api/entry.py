"""The public names that need JAX's internals, or stand-ins for them on a JAX whose internals have changed.

This module, and all that it imports outside the `try`, use only the public interface of JAX.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NoReturn

import jax
from jax import jit

from jaxshape.api.options import is_switched_off, parse
from jaxshape.rewrite.errors import OptimizationError
from jaxshape.rewrite.fallback import give_up

failure: OptimizationError | None = None  # why jaxshape cannot work with this JAX
_warned: set[str] = set()  # for the whole process


def _without_rewriting(wrap: Callable[..., Any], fun: Callable[..., Any] | None = None, /, **keywords: Any) -> Any:
    options, jit_keywords = parse(keywords)
    if fun is None:
        return functools.partial(_without_rewriting, wrap, **keywords)
    if failure and not is_switched_off():
        give_up(replace(options, warned=_warned), failure)
    return wrap(fun, **jit_keywords)


def _unavailable(*args: Any, **kwargs: Any) -> NoReturn:
    raise OptimizationError(f"This part of jaxshape does not work on jax {jax.__version__}, because {failure}")


try:
    from jaxshape.api.compare import compare
    from jaxshape.api.explain import explain, plan
    from jaxshape.api.magic import load_ipython_extension
    from jaxshape.api.optimize import optimize
    from jaxshape.api.transform import keep, transform
    from jaxshape.stepwise.remap import remap
    from jaxshape.stepwise.shards import merge_shards, split_shards
    from jaxshape.tools.report.comparison import Comparison
    from jaxshape.tools.report.plan import Plan
    from jaxshape.tools.report.report import Report
except Exception as error:
    failure = OptimizationError(
        f"it needs something that this version lacks ({type(error).__name__}: {error}). "
        "Upgrade jaxshape, or install an older JAX."
    )
    failure.__cause__ = error
    if not TYPE_CHECKING:
        keep = lambda fun: fun
        optimize, transform = (functools.partial(_without_rewriting, wrap) for wrap in (jit, keep))
        compare = explain = plan = load_ipython_extension = remap = merge_shards = split_shards = _unavailable
        Comparison = Plan = Report = type("Unavailable", (), {"__new__": _unavailable})
