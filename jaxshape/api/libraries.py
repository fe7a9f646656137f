"""Puts `optimize` under a library's own jit.

Such a jit takes models apart, calls `jax.jit` on a function of plain arrays, and puts them together again. With
`optimize` in the place of that one call, the library's meaning is kept by construction, and every option applies.
"""

import contextlib
import contextvars
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import jax

from jaxshape.api.wrapper import Wrapper

Tool = TypeVar("Tool", bound=Callable[..., Any])

_LIBRARIES = ("equinox", "flax")
_replacing = threading.RLock()
_question: contextvars.ContextVar[Callable[..., Any] | None] = contextvars.ContextVar("question", default=None)


@contextlib.contextmanager
def in_place_of_jit(decorator: Callable[..., Any]) -> Iterator[None]:
    """A context in which `jax.jit` is `decorator`, for this thread alone."""
    with _replacing:
        original, thread = jax.jit, threading.get_ident()

        @functools.wraps(original)
        def jit(*args: Any, **keywords: Any) -> Any:
            return (decorator if threading.get_ident() == thread else original)(*args, **keywords)

        jax.jit = jit
        try:
            yield
        finally:
            jax.jit = original


class Inner(Wrapper):
    """The optimized function of plain arrays inside a library's jit.

    `explain` and `compare` call the library's `lower`, which takes the models apart and then calls this one.
    """

    def __reduce__(self) -> Any:
        return Inner, (self.jitted,)

    def lower(self, *args: Any, **kwargs: Any) -> Any:
        if question := _question.get():
            _question.set(None)
            raise _Answer(question(self.jitted, *args, **kwargs))
        return self.jitted.lower(*args, **kwargs)


class _Answer(Exception):
    """Carries a tool's result out of the library, which expects a lowered program."""


def through_libraries(tool: Tool) -> Tool:
    """Lets `tool(fun, *args, **kwargs)` take a `fun` from `jaxshape.nnx` or `jaxshape.equinox`, and its models."""

    @functools.wraps(tool)
    def wrapper(fun: Any, /, *args: Any, **kwargs: Any) -> Any:
        if lower := _lower_of_library(fun):
            token = _question.set(tool)
            try:
                lower(*args, **kwargs)
            except _Answer as answer:
                return answer.args[0]
            finally:
                _question.reset(token)
            raise TypeError(
                f"{tool.__name__} needs a function from jaxshape.nnx.optimize or jaxshape.equinox.optimize. "
                "Put that in the place of the library's own jit."
            )
        return tool(fun, *args, **kwargs)

    return cast(Tool, wrapper)


def _lower_of_library(fun: Any) -> Callable[..., Any] | None:
    if hasattr(fun, "func") and hasattr(fun, "keywords"):  # both libraries bind a method as a partial
        lower = _lower_of_library(fun.func)
        return lower and functools.partial(lower, *fun.args, **fun.keywords)
    is_theirs = type(fun).__module__.partition(".")[0] in _LIBRARIES
    return fun.lower if is_theirs and hasattr(type(fun), "lower") else None
