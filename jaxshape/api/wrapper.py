"""The base of optimized functions that have work to do in Python on each call."""

import functools
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from jaxshape.rewrite.fallback import as_written, fail_open
from jaxshape.rewrite.options import Options


class Wrapper:
    """Wraps a jitted function, and keeps its interface: `lower`, `trace`, `eval_shape`, binding as a method."""

    decorator: Callable[..., Any]  # which makes this wrapper again, from `__wrapped__`

    def __init__(self, jitted: Any) -> None:
        self.jitted = jitted
        functools.update_wrapper(self, jitted, updated=())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.jitted(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name == "jitted":  # not set yet, as while unpickling
            raise AttributeError(name)
        return getattr(self.jitted, name)

    def __reduce__(self) -> Any:
        """Pickles as what it was made from, without its caches."""
        return self.decorator, (self.__wrapped__,)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)


class Prepared(NamedTuple):
    """A call that is ready to be made."""

    run: Callable[[], Any]
    has_effects: bool


class Dispatcher(Wrapper):
    """Decides on each call how the function runs. Once that has failed, the jitted function runs as written."""

    def __init__(self, jitted: Any, options: Options) -> None:
        super().__init__(jitted)
        self._options, self._has_failed = options, False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        def original() -> Any:
            with as_written():
                result = self.jitted(*args, **kwargs)
            self._has_failed = True  # only now is it known that the caller made no mistake
            return result

        def unprepared() -> Callable[[], Any]:
            result = original()
            return lambda: result

        def prepared() -> Callable[[], Any]:
            call = self.prepare(args, kwargs)
            if call is None:
                return lambda: self.jitted(*args, **kwargs)
            may_repeat = lambda: not (call.has_effects or any(map(_is_deleted, jax.tree.leaves((args, kwargs)))))
            return lambda: fail_open(self._options, call.run, original, keeps_limit=True, may_repeat=may_repeat)

        return original() if self._has_failed else fail_open(self._options, prepared, unprepared, keeps_limit=True)()

    def prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Prepared | None:
        """Returns what makes the call, or None to leave it to the jitted function. Nothing may be donated yet."""
        raise NotImplementedError


def _is_deleted(value: Any) -> bool:
    return isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer) and value.is_deleted()
