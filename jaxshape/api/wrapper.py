"""The base of optimized functions that have work to do in Python on each call."""

import contextlib
import functools
import types
from collections.abc import Callable
from typing import Any

from jaxshape.rewrite.fallback import as_written, fail_open
from jaxshape.rewrite.options import Options


class Wrapper:
    """Has the surface of the jitted function that it wraps: `lower`, `trace`, `eval_shape`, binding as a method."""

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
        from jaxshape.api.entry import optimize

        fun, keywords = self._jaxshape
        return functools.partial(optimize, **keywords), (fun,)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)


class Dispatcher(Wrapper):
    """Decides on each call how the function runs. If that fails, the jitted function runs as written."""

    def __init__(self, jitted: Any, options: Options) -> None:
        super().__init__(jitted)
        self._options = options

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        def original() -> Callable[[], Any]:
            with as_written() if self._options.memory_limit is None else contextlib.nullcontext():
                result = self.jitted(*args, **kwargs)
            return lambda: result

        run = fail_open(self._options, lambda: self.prepare(args, kwargs), original, keeps_limit=True)
        return run() if run else self.jitted(*args, **kwargs)

    def prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], Any] | None:
        """Returns what makes the call, or None to leave it to the jitted function. Nothing may be donated yet."""
        raise NotImplementedError
