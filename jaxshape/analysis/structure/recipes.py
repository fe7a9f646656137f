"""Large arrays that are cheap to make from small ones, such as `eye`, `diag(v)` or an outer product.

Storing such an array costs memory and hides its structure from its readers. It is often better to make it again.
"""

from collections.abc import Callable

from jax import lax

from jaxshape.analysis.cached import analysis
from jaxshape.analysis.sizes import known_less
from jaxshape.ir.graph import Node, ancestors, constant_p
from jaxshape.ir.indexing import indexing
from jaxshape.ir.properties import ELEMENTWISE, VIEWS

SMALLER = 4  # an array that is this many times smaller than another counts as one of its factors
_MAX_OPERATIONS = 48  # in a recipe
_NO_ARITHMETIC = VIEWS | {lax.concatenate_p, lax.convert_element_type_p, lax.iota_p, constant_p}


def _is_cheap(node: Node) -> bool:
    """Whether the operation only moves entries, or is an elementwise sum, product, comparison or selection."""
    is_simple = node.primitive in ELEMENTWISE and (bool(indexing(node).linear) or node.dtype == bool)
    return is_simple or node.primitive in _NO_ARITHMETIC


@analysis
def is_expansion(node: Node) -> bool:
    """Whether cheap operations make the array from smaller ones alone."""
    return _is_cheap(node) and all(is_expansion(x) or known_less(x.size, node.size) for x in node.inputs)


def recipe(array: Node, may_repeat: Callable[[Node], bool] = _is_cheap) -> list[Node]:
    """The operations that make `array` from its factors, in program order. Empty if there are too many.

    The list goes back through expansions, and through the large values for which `may_repeat` holds.
    """
    seen: list[Node] = []

    def is_given(node: Node) -> bool:
        seen.append(node)
        is_step = is_expansion(node) or (may_repeat(node) and known_less(array.size, SMALLER * node.size))
        return not is_step or len(seen) > 4 * _MAX_OPERATIONS

    nodes = ancestors([array], is_given)
    return nodes if len(nodes) <= _MAX_OPERATIONS else []
