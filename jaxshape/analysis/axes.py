"""The indices along which an operation can run in parts. `parts.py` runs it on one part."""

import math

from jaxshape.analysis.axes_in_bodies import AxisPath, axis_paths
from jaxshape.analysis.cached import analysis
from jaxshape.analysis.sizes import is_static
from jaxshape.compat import Aval, is_array
from jaxshape.compat.loops import scan_layout
from jaxshape.ir.graph import Node
from jaxshape.ir.indexing import Axes, Index, indexing
from jaxshape.ir.properties import has_only_threefry_keys

_GENERATING = ("random_bits", "random_split", "random_fold_in")


@analysis
def divisible_indices(node: Node) -> list[Index]:
    """Returns the parallel and reduced indices that are longer than 1. The operation must be pure, with known sizes."""
    if not _is_divisible(node):
        return []
    indices = [*indexing(node).indices, *_scan_index(node), *indices_of_bodies(node)]
    return [index for index in indices if not index.windows and extent(node, index) > 1]


def _is_divisible(node: Node) -> bool:
    if node.primitive.name in _GENERATING and not has_only_threefry_keys(node):
        return False
    return node.is_pure and all(is_array(x) and is_static(x.shape) for x in _avals(node))


def index_along(value: Node, axis: int, windowed: bool = False) -> Index | None:
    """Returns the divisible index that runs along an axis of a value. With `windowed`, one with windows counts too."""
    node, place = value.producer, result_place(value)
    if windowed and (index := indexing(node).to(axis, place)) and index.windows and _is_divisible(node):
        return index
    return next((index for index in divisible_indices(node) if index.results[place] == axis), None)


def result_place(value: Node) -> int:
    """Returns the position of a value among the results of the operation that makes it."""
    return 0 if value.producer is value else value.index


def extent(node: Node, index: Index) -> int:
    """Returns into how many equal rows an index divides: the shorter length, where a reshape merges or splits it."""
    pairs = zip(_avals(node), (*index.operands, *index.results), strict=True)
    return math.gcd(*(max(aval.shape[axis], 1) for aval, axis in pairs if axis is not None))


def _avals(node: Node) -> list[Aval]:
    return [*(aval for operand in node.inputs for aval in operand.avals), *node.avals]


def _scan_index(node: Node) -> list[Index]:
    """Returns the index of a scan's steps. Its parts must run in order, each from the carry that the last one left."""
    if node.primitive.name != "scan":
        return []
    consts, carry = scan_layout(node.params)
    xs, ys = len(node.inputs) - consts - carry, len(node.avals) - carry
    return [Index((None,) * (consts + carry) + (0,) * xs, (None,) * carry + (0,) * ys, "scan")] if xs or ys else []


def sources_of(value: Node, axis: int, rows: int) -> Axes | None:
    """Returns the axis of each operand that `axis` comes from, or None unless each of its `rows` is computed alone."""
    index = index_along(value, axis)
    is_direct = index and not index.reduction and extent(value.producer, index) % max(rows, 1) == 0
    return index.operands if index and is_direct else None


@analysis
def indices_of_bodies(node: Node) -> dict[Index, AxisPath]:
    """Returns the parallel indices of a loop or a branch, each with the way that it takes through the bodies."""
    if node.primitive.name not in ("scan", "while", "cond") or not _is_divisible(node):
        return {}
    axes = lambda found, values: tuple(found.get(place) for place in range(len(values)))
    return {Index(axes(x.operands, node.inputs), axes(x.results, node.avals)): x for x in axis_paths(node, sources_of)}
