"""A function with its arguments, in a form that can be called any number of times."""

import functools
import inspect
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
from jax import jit

JIT_KEYWORDS = tuple(inspect.signature(jit).parameters)[1:]


@dataclass(frozen=True)
class Call:
    """Runs `function` without touching the caller's arrays: what it could consume or change is copied."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    donates: bool = False

    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments for one call, ready on their devices."""
        if not self._needs_copies:
            return self.args, self.kwargs
        return jax.tree.map(self._copy, (self.args, self.kwargs))

    def seconds(self) -> float:
        """The time of one call, until its results are ready."""
        args, kwargs = self.arguments()
        start = time.perf_counter()
        jax.block_until_ready(self.function(*args, **kwargs))
        return time.perf_counter() - start

    def outcome(self) -> tuple[Any, float]:
        """All that one call gives (its results, then what it left in its refs), and its time."""
        args, kwargs = self.arguments()
        start = time.perf_counter()
        results = jax.block_until_ready(self.function(*args, **kwargs))
        seconds = time.perf_counter() - start
        return (results, [ref[...] for ref in _refs((args, kwargs))]), seconds

    @functools.cached_property
    def _needs_copies(self) -> bool:
        return self.donates or bool(_refs((self.args, self.kwargs)))

    def _copy(self, leaf: Any) -> Any:
        if isinstance(leaf, jax.Ref):
            return jax.new_ref(leaf[...])
        return leaf.copy().block_until_ready() if self.donates and isinstance(leaf, jax.Array) else leaf


def _refs(tree: Any) -> list[Any]:
    return [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Ref)]


def jit_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options of a decorator that `jax.jit` takes too."""
    return {name: value for name, value in options.items() if name in JIT_KEYWORDS}


def donates(options: Mapping[str, Any]) -> bool:
    return any(options.get(name) not in (None, ()) for name in ("donate_argnums", "donate_argnames"))


def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """The same function as a new object, for which JAX has no trace and no executable yet."""

    @functools.wraps(function, updated=())
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    return wrapper


def warm_shared_caches(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any], options: Mapping[str, Any]
) -> None:
    """Lowers `function` once, so that the first version to compile does not pay for all the others.

    JAX keeps the traces of the library functions that a program calls, and imports some of them late.
    """
    jit(untraced(function), **jit_options(options)).lower(*args, **kwargs)
