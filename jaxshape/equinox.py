"""`optimize` for Equinox."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxshape.api import entry
from jaxshape.api.libraries import Inner, in_place_of_jit
from jaxshape.api.options import parse
from jaxshape.tools.measure.call import JIT_KEYWORDS

__all__ = ["optimize"]


def optimize(fun: Callable[..., Any] | None = None, /, **keywords: Any) -> Any:
    """Stands in for `equinox.filter_jit`: arrays are traced, and all other leaves are static.

    It takes the keywords of `filter_jit` and those of `jaxshape.optimize`.
    """
    import equinox

    options, _ = parse(keywords, others=("donate", *JIT_KEYWORDS))
    if fun is None:
        return functools.partial(optimize, **keywords)
    # Equinox caches by the keywords that it passes on. These two make them hashable, and unlike its own.
    keywords |= {"rules": options.rules, "disable": options.disable}
    with in_place_of_jit(_optimize_filtered):
        return equinox.filter_jit(fun, **keywords)


def _optimize_filtered(pure: Callable[..., Any], shapes: Any = None, **keywords: Any) -> Any:
    return Inner(entry.optimize(pure, **keywords)) if shapes is None else _WithShapes(pure, shapes, keywords)


class _WithShapes:
    """Equinox calls `pure(donated, kept, static)` with the leaves of the arguments. Their specs must follow."""

    def __init__(self, pure: Callable[..., Any], shapes: Any, keywords: dict[str, Any]) -> None:
        self._pure, self._shapes, self._keywords = pure, shapes, keywords
        self._by_structure: dict[Any, Inner] = {}

    def __call__(self, *arguments: Any) -> Any:
        return self._optimized(*arguments)(*arguments)

    def lower(self, *arguments: Any) -> Any:
        return self._optimized(*arguments).lower(*arguments)

    def _optimized(self, donated: dict[str, Any], kept: dict[str, Any], static: Any) -> Inner:
        _, (_, first), (_, rest) = static
        key = first, rest, tuple(donated)
        if key not in self._by_structure:
            specs = _specs_of_leaves(self._shapes, first, rest)
            groups = [{name: specs.get(name) for name in group} for group in (donated, kept)]
            self._by_structure[key] = Inner(entry.optimize(self._pure, shapes=(*groups, None), **self._keywords))
        return self._by_structure[key]


def _specs_of_leaves(shapes: Any, first: Any, rest: Any) -> dict[str, tuple[str | None, ...]]:
    """`first` is the structure of the first argument, and `rest` that of `((*others, None), kwargs)`."""
    specs: list[str | None] = [None] * (first.num_leaves + rest.num_leaves)
    others, _ = rest.unflatten(range(first.num_leaves, len(specs)))
    places = (first.unflatten(range(first.num_leaves)), *others)[:-1]
    if not isinstance(shapes, str) and len(shapes) != len(places):
        raise ValueError(f"shapes has {len(shapes)} specs, but the call has {len(places)} positional arguments.")

    def assign(spec: str | None, subtree: Any) -> None:
        for place in jax.tree.leaves(subtree):
            specs[place] = spec

    jax.tree.map(assign, shapes if isinstance(shapes, str) else tuple(shapes), places, is_leaf=lambda x: x is None)
    return {"first": tuple(specs[: first.num_leaves]), "rest": tuple(specs[first.num_leaves :])}
