"""Whether a long chain of products would lose its best order by being rolled into a loop."""

from jax import lax

from jaxshape.analysis.cached import analysis
from jaxshape.analysis.structure.definitions import is_definable
from jaxshape.ir.graph import Graph, Node
from jaxshape.ir.properties import named
from jaxshape.rewrite.context import Context
from jaxshape.rules.products.reorder import reordered_on_trial

_LONG = 6  # products in a row
_GAIN = 3  # times; a rolled body gets a part of what there is to gain, so only more than this counts
_ENTRYWISE = named("mul div square integer_pow")


def gains_as_one_product(graph: Graph, context: Context) -> bool:
    if max(map(_products_in_a_row, graph.nodes)) < _LONG:
        return False
    reordered, model = reordered_on_trial(graph, context), context.model
    return reordered is not None and _GAIN * model.of_graph(reordered).seconds < model.of_graph(graph).seconds


@analysis
def _products_in_a_row(node: Node) -> int:
    """Counts only those that keep a matrix, since a vector in a loop has its best order already."""
    if not is_definable(node) or node.ndim < 2:
        return 0
    if node.primitive in _ENTRYWISE and all(map(_follows_product, node.inputs)):
        return 0  # such as a normalization, which is not linear in the product so far
    return max(map(_products_in_a_row, node.inputs), default=0) + (node.primitive is lax.dot_general_p)


@analysis
def _follows_product(node: Node) -> bool:
    return node.primitive is lax.dot_general_p or any(map(_follows_product, node.inputs))
