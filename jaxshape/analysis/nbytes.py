"""How many elements and bytes a value holds."""

import math

import jax

from jaxshape import compat
from jaxshape.analysis.cached import analysis
from jaxshape.compat import Aval
from jaxshape.ir.graph import Node


class UnknownSizeError(ValueError):
    """A size is symbolic."""


@analysis
def nbytes(node: Node) -> int:
    return sum(map(bytes_of, node.avals))


def bytes_of(aval: Aval) -> int:
    """On one device. A ref counts as what it holds, and a token as nothing."""
    aval = getattr(aval, "inner_aval", aval)
    return elements_of(aval) * compat.itemsize(aval.dtype) if compat.is_array(aval) else 0


def elements_of(aval: Aval) -> int:
    if not compat.is_array(aval):
        return 0
    if any(map(jax.export.is_symbolic_dim, aval.shape)):
        raise UnknownSizeError(f"Memory is planned for known sizes, but a value is {aval}. Give concrete shapes.")
    return math.prod(aval.sharding.shard_shape(aval.shape) if compat.is_placed(aval) else aval.shape)
