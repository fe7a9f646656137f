"""`optimize`, which stands in for `jax.jit`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from jax import jit  # here and elsewhere, since `optimize` may later take the place of `jax.jit`

from jaxshape.api.buckets import Bucketed
from jaxshape.api.check import Compared
from jaxshape.api.options import is_switched_off, parse
from jaxshape.api.stepwise import Stepwise
from jaxshape.api.transform import rewritten_late
from jaxshape.api.unwrap import remember
from jaxshape.api.wrapper import Wrapper
from jaxshape.rewrite.options import Options
from jaxshape.rewrite.rule import Numerics
from jaxshape.shapes.tracing import Polymorphic


def optimize(fun: Callable[..., Any] | None = None, /, **keywords: Any) -> Any:
    """Compiles `fun` as `jax.jit` does, after rewriting it into what an expert would have written.

    It takes every keyword of `jax.jit`, and these:

    Args:
      numerics: "exact", "real" (the default) or "fast": how far floating-point results may move.
      rules: your own rules, declared with `rule`, to try before the built-in ones.
      disable: the names of rules or families to leave out.
      strict: whether a failure inside jaxshape raises. Otherwise it warns once, and the original runs.
      check: whether the first call for each signature also runs the original, and compares the results.
      shapes: a `jax.export` shape spec for each argument, to trace once for all sizes.
      buckets: with `shapes`, "pow2" or the sizes to pad to, to compile once for each.
      mode: "fused" for one XLA program, or "stepwise" to run step by step on the aliasing plan.
      memory_limit: the peak on one device beyond the arguments, in bytes or like "2GiB".
      tune: whether to time the close candidates on the device, and remember the fastest on disk.
        A `pathlib.Path` says in which folder.
    """
    options, jit_keywords = parse(keywords)
    if fun is None:
        return functools.partial(optimize, **keywords)
    if is_switched_off():
        return jit(fun, **jit_keywords)
    if _holds_no_data(fun) and set(keywords) - set(jit_keywords) <= {"numerics", "strict"}:
        return remember(jit(_shared(fun, options.numerics, options.strict), **jit_keywords), fun, keywords)
    if options.shapes is None and options.buckets is None:
        return _remembered(_compile(fun, options, **jit_keywords), fun, keywords)
    polymorphic = Polymorphic(fun, options, jit_keywords)
    optimized = _compile(polymorphic.as_function(), options, **jit_keywords)
    optimized.clear_cache = polymorphic.clearing(optimized.clear_cache)
    if options.buckets is not None:
        compile_bucket = functools.partial(_compile, options=options)
        optimized = Bucketed(optimized, polymorphic, options, jit_keywords, compile_bucket)
    return _remembered(optimized, fun, keywords)


def _remembered(optimized: Any, fun: Callable[..., Any], keywords: dict[str, Any]) -> Any:
    if isinstance(optimized, Wrapper):
        optimized.decorator = functools.partial(optimize, **keywords)
    return remember(optimized, fun, keywords)


def _holds_no_data(fun: Any) -> bool:
    """Whether keeping `fun` alive costs nothing: a `def` at the top level of a module or a class."""
    return inspect.isfunction(fun) and "<" not in fun.__qualname__ and not fun.__closure__


@functools.lru_cache(maxsize=256)
def _shared(fun: Callable[..., Any], numerics: Numerics, strict: bool) -> Callable[..., Any]:
    """One wrapper for all calls of `optimize(fun)`.

    JAX caches by function, so `optimize(f)(x)` in a loop then compiles once, as `jax.jit(f)(x)` does.
    """
    return rewritten_late(fun, Options(numerics, strict=strict))


def _compile(fun: Callable[..., Any], options: Options, **jit_keywords: Any) -> Any:
    optimized: Any = jit(rewritten_late(fun, options), **jit_keywords)
    if options.mode == "stepwise":
        optimized = Stepwise(optimized, options)
    if options.check:
        optimized = Compared(optimized, options)
    return optimized
