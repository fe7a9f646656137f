"""After a failure inside jaxshape, the original program runs and the user gets one warning."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import TypeVar

import jax

from jaxshape.rewrite.errors import MismatchError, OptimizationError, Refusal
from jaxshape.rewrite.options import Options

Result = TypeVar("Result")

_AS_WRITTEN = "jaxshape runs the function as written"

is_paused = contextvars.ContextVar("is_paused", default=False)


@contextlib.contextmanager
def as_written() -> Iterator[None]:
    """A context in which lowering rewrites nothing, but for optimized functions with a memory limit."""
    token = is_paused.set(True)
    try:
        yield
    finally:
        is_paused.reset(token)


def fail_open(
    options: Options,
    attempt: Callable[[], Result],
    original: Callable[[], Result],
    keeps_limit: bool = False,
    may_repeat: Callable[[], bool] = lambda: True,
) -> Result:
    """Returns `attempt()`. If that fails, returns `original()` and warns.

    A mistake in the user's function makes the original fail too. It then raises what `jax.jit` raises, with no warning.
    `keeps_limit` says that `memory_limit` is still enforced on the original. `may_repeat()` is False if the failed
    attempt may have done what must not be done twice, and then its error is raised.
    """
    try:
        return attempt()
    except Exception as error:
        if _must_raise(options, error) or not may_repeat():
            raise
        failure = error
    result = original()
    give_up(options, failure, keeps_limit)
    return result


def give_up(options: Options, error: Exception, keeps_limit: bool = False) -> str:
    """Warns that the original runs, and returns the cause. Raises if the options do not let the original run."""
    if _must_raise(options, error):
        raise error
    cause = str(error) if isinstance(error, OptimizationError) else f"{type(error).__name__}: {error}"
    if options.memory_limit is not None and not keeps_limit:
        raise Refusal(
            f"jaxshape cannot enforce memory_limit on jax {jax.__version__}, because {cause}. "
            "Without that option, the function runs as written."
        ) from error
    if not any(message.startswith(_AS_WRITTEN) for message in options.warned):  # one fault can fail several steps
        options.warn(f"{_AS_WRITTEN} on jax {jax.__version__}, because {cause}")
    return cause


def _must_raise(options: Options, error: Exception) -> bool:
    """Whether the error goes to the caller. So does a warning that the user's filter made an exception."""
    return options.strict or isinstance(error, Refusal | MismatchError | Warning)
