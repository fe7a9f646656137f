"""Keeps a long chain of matrix products from being rolled into a loop, where it could no longer be reordered."""

from jax import lax

from jaxshape.analysis.cached import analysis
from jaxshape.analysis.structure.definitions import is_definable
from jaxshape.ir.graph import Graph, Node
from jaxshape.ir.properties import named
from jaxshape.rewrite.context import Context
from jaxshape.rules.products.reorder import reordered_on_trial

_LONG = 6  # products in a row
_GAIN = 3  # a smaller speed-up does not count, since the body of a loop is reordered too
_ENTRYWISE = named("mul div square integer_pow")


def gains_as_one_product(graph: Graph, context: Context) -> bool:
    """Whether reordering the unrolled graph gains much more than a loop over its steps could."""
    if max(map(_products_in_a_row, graph.nodes)) < _LONG:
        return False
    reordered, model = reordered_on_trial(graph, context), context.model
    return reordered is not None and _GAIN * model.of_graph(reordered).seconds < model.of_graph(graph).seconds


@analysis
def _products_in_a_row(node: Node) -> int:
    """The length of the longest chain of products that ends here. Products that give a vector end a chain."""
    if not is_definable(node) or node.ndim < 2:
        return 0
    if node.primitive in _ENTRYWISE and all(map(_follows_product, node.inputs)):
        return 0  # such as a normalization, which is not linear in the product so far
    return max(map(_products_in_a_row, node.inputs), default=0) + (node.primitive is lax.dot_general_p)


@analysis
def _follows_product(node: Node) -> bool:
    return node.primitive is lax.dot_general_p or any(map(_follows_product, node.inputs))
