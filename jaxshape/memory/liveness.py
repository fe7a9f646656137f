"""When each value dies, and how many bytes it holds until then."""

import math
from collections.abc import Container, Hashable, Iterable, Sequence
from typing import TypeVar

import jax

from jaxshape.ir import compat
from jaxshape.ir.compat import Aval

V = TypeVar("V", bound=Hashable)


class UnknownSizeError(ValueError):
    """A size is symbolic."""


def deaths(touched: Sequence[Iterable[V]], kept: Container[V]) -> list[list[V]]:
    """For each step, given what each reads and writes, the values that no later step needs."""
    last = {value: index for index, values in enumerate(touched) for value in values}
    dying: list[list[V]] = [[] for _ in touched]
    for value, index in last.items():
        if value not in kept:
            dying[index].append(value)
    return dying


def bytes_of(aval: Aval) -> int:
    """On one device. A ref counts as what it holds, and a token as nothing."""
    aval = getattr(aval, "inner_aval", aval)
    return elements_of(aval) * aval.dtype.itemsize if compat.is_array(aval) else 0


def elements_of(aval: Aval) -> int:
    if not compat.is_array(aval):
        return 0
    if any(map(jax.export.is_symbolic_dim, aval.shape)):
        raise UnknownSizeError(f"Memory is planned for known sizes, but a value is {aval}. Give concrete shapes.")
    return math.prod(aval.sharding.shard_shape(aval.shape) if compat.is_placed(aval) else aval.shape)
