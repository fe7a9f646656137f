"""The base of optimized functions that have work to do in Python on each call."""

import functools
import types
from typing import Any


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
        from jaxshape.api.optimize import optimize

        fun, keywords = self._jaxshape
        return functools.partial(optimize, **keywords), (fun,)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)
