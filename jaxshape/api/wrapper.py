"""The base of optimized functions that have work to do in Python on each call."""

import functools
import types
from typing import Any

import jax

from jaxshape.ir import compat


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


def flat_arguments(jitted: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The leaves that are not static, in the order of the inputs of `jitted.trace(*args, **kwargs).jaxpr`."""
    return jax.tree.leaves([tree for _, tree in arguments_by_owner(jitted, args, kwargs)])


def arguments_by_owner(jitted: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[tuple[int | str, Any]]:
    """The arguments that are not static, each with its position or keyword, in the order that JAX flattens them."""
    positions, names = compat.static_arguments(jitted)
    dynamic = [(at, x) for at, x in enumerate(args) if at not in positions and at - len(args) not in positions]
    return [*dynamic, *((name, kwargs[name]) for name in sorted(kwargs) if name not in names)]
