"""The built-in rules: every declaration in the packages that hold them."""

import functools
import importlib
import pkgutil
from collections.abc import Iterator

from jaxshape.rewrite.errors import OptimizationError
from jaxshape.rewrite.rule import Rule

_PACKAGES = ("jaxshape.rules", "jaxshape.passes", "jaxshape.memory")


@functools.cache
def builtin_rules() -> tuple[Rule, ...]:
    """In the order in which they are tried: by package, by file name, and then as they stand in the file."""
    try:
        return tuple(_declared_rules())
    except Exception as error:  # a rule may name a primitive that this JAX lacks
        raise OptimizationError(f"its rules cannot be loaded: {type(error).__name__}: {error}") from error


def _declared_rules() -> Iterator[Rule]:
    for name in _PACKAGES:
        path = importlib.import_module(name).__path__
        for found in pkgutil.walk_packages(path, f"{name}."):
            members = vars(importlib.import_module(found.name)).values()
            yield from (x for x in members if isinstance(x, Rule) and x.function.__module__ == found.name)
