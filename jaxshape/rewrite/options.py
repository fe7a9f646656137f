"""What the user asked of one optimized function."""

import os
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from jaxshape.rewrite.errors import OptimizationWarning
from jaxshape.rewrite.rule import LEVELS, Numerics, Rule


@dataclass(frozen=True, eq=False)
class Options:
    """The keywords that `optimize` adds to those of `jax.jit`, checked already."""

    numerics: Numerics = "real"
    rules: tuple[Rule, ...] = ()
    disable: frozenset[str] = frozenset()
    strict: bool = False
    check: bool = False
    shapes: Any = None
    buckets: Any = None
    mode: str = "fused"
    memory_limit: int | None = None
    tune: bool | os.PathLike[str] = False
    warned: set[str] = field(default_factory=set, repr=False)

    def __repr__(self) -> str:
        return f"Options({self.numerics})"

    def warn(self, message: str) -> None:
        """Gives an `OptimizationWarning`, once for each cause, whatever the signature or the line."""
        if (cause := message.partition(" at ")[0]) not in self.warned:
            self.warned.add(cause)
            warnings.warn(message, OptimizationWarning, stacklevel=2)

    def allows(self, numerics: Numerics) -> bool:
        return LEVELS.index(numerics) <= LEVELS.index(self.numerics)

    def permits(self, rule: Rule) -> bool:
        return self.allows(rule.numerics) and self.disable.isdisjoint((rule.name, rule.family))

    def covers(self, inner: "Options") -> bool:
        """Whether rewriting under these options keeps all that `inner` asks for."""
        has_rules = set(inner.rules) <= set(self.rules) and inner.disable <= self.disable
        has_limit = inner.memory_limit is None or inner.memory_limit >= (self.memory_limit or float("inf"))
        return inner.allows(self.numerics) and has_rules and has_limit


def as_tuple(given: Any) -> tuple[Any, ...]:
    """The value of an option that takes one thing or several, as a tuple."""
    return tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
