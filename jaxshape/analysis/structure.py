"""What is known of an array from the way it was built: where it repeats itself, and where its zeros are.

A matrix is the last two axes of an array. Nothing is assumed of an argument's values.
"""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from jax import lax

from jaxshape.analysis.cached import analysis
from jaxshape.analysis.constants import uniform_value
from jaxshape.analysis.envelope import Envelope
from jaxshape.analysis.progressions import progression, run_of
from jaxshape.analysis.sizes import is_static, known_equal
from jaxshape.ir import compat
from jaxshape.ir.graph import Node, constant_p, result_p
from jaxshape.ir.properties import ELEMENTWISE, SCATTERS, named, scattered_window

_LARGEST_CONSTANT = 2**24  # elements that are worth reading
_KEEPS_ZERO = named("abs conj convert_element_type imag neg real sqrt square")
_REARRANGES = named("slice pad concatenate")
# The signs of `left - right` at which each comparison holds.
_SIGNS = {"lt": {-1}, "le": {-1, 0}, "eq": {0}, "ne": {-1, 1}, "ge": {0, 1}, "gt": {1}}


def is_numeric(node: Node) -> bool:
    return compat.is_array(node.aval) and isinstance(node.dtype, np.dtype)


def carried_axes(node: Node) -> dict[int, int] | None:
    """Where a broadcast or a transposition puts each axis of its operand, other than those of size 1."""
    if node.primitive is lax.broadcast_in_dim_p:
        places = node.broadcast_dimensions
    elif node.primitive is lax.transpose_p:
        places = np.argsort(node.permutation)
    else:
        return None
    return {axis: int(place) for axis, place in enumerate(places) if node.inputs[0].shape[axis] != 1}


def product_places(product: Node, side: int) -> dict[int, int]:
    """Where a product puts the axes of one operand that it does not sum over."""
    inner, batch = product.dimension_numbers
    free = [axis for axis in range(product.inputs[side].ndim) if axis not in (*inner[side], *batch[side])]
    first = product.ndim - len(free) if side else len(batch[side])
    return {**{axis: at for at, axis in enumerate(batch[side])}, **{axis: first + at for at, axis in enumerate(free)}}


def viewed(node: Node) -> tuple[Node, dict[int, int]]:
    """What lies behind any broadcasts and transpositions, and where its axes of a size other than 1 end up."""
    places = {axis: axis for axis, size in enumerate(node.shape) if size != 1}
    while (carried := carried_axes(node)) is not None:
        node, places = node.inputs[0], {axis: places[place] for axis, place in carried.items()}
    return node, places


@analysis
def varying_axes(node: Node) -> frozenset[int]:
    """The axes along which the elements may differ."""
    if not compat.is_array(node.aval):
        return frozenset()
    axes = frozenset(axis for axis, size in enumerate(node.shape) if size != 1)
    if node.primitive is lax.iota_p:
        return axes & {node.dimension}
    if (carried := carried_axes(node)) is not None:
        return frozenset(carried[axis] for axis in varying_axes(node.inputs[0]))
    if node.primitive in ELEMENTWISE or node.primitive.name == "tile":
        return frozenset().union(*map(varying_axes, node.inputs))
    return axes


@dataclass(frozen=True)
class _Mask:
    """One where the sign of `offset + sum(slope * index[axis])` is among `signs`, and zero elsewhere."""

    slopes: dict[int, int]
    offset: int
    signs: frozenset[int]

    def opposite(self) -> "_Mask":
        return replace(self, signs=frozenset([-1, 0, 1]) - self.signs)


@analysis
def _mask(node: Node) -> _Mask | None:
    if node.primitive.name in _SIGNS:
        left, right = map(progression, node.inputs)
        if left is None or right is None:
            return None
        steps = enumerate(itertools.zip_longest(left.steps, right.steps, fillvalue=0))
        slopes = {axis: a - b for axis, (a, b) in steps if a != b}
        return _Mask(slopes, left.start - right.start, frozenset(_SIGNS[node.primitive.name]))
    if node.primitive is lax.convert_element_type_p:
        return _mask(node.inputs[0])
    if (carried := carried_axes(node)) is not None and (mask := _mask(node.inputs[0])):
        return replace(mask, slopes={carried[axis]: slope for axis, slope in mask.slopes.items()})
    if (values := _constant_matrix(node)) is not None and values.ndim == 2 and len(values) > 1:
        is_eye = values.shape[1] == len(values) == np.count_nonzero(values) and (values.diagonal() == 1).all()
        return _Mask({0: 1, 1: -1}, 0, frozenset([0])) if is_eye else None
    return None


def _constant_matrix(node: Node) -> np.ndarray | None:
    is_matrix = node.primitive is constant_p and is_numeric(node) and node.ndim >= 2
    return np.asarray(node.value) if is_matrix and node.size <= _LARGEST_CONSTANT else None


def identity_axes(node: Node) -> frozenset[int] | None:
    """The two axes along which the array is an identity matrix, whatever the other indices are."""
    mask = _mask(node)
    if mask and mask.signs == {0} and not mask.offset and sorted(mask.slopes.values()) == [-1, 1]:
        return frozenset(mask.slopes) if known_equal(*(node.shape[x] for x in mask.slopes)) else None
    return None


@analysis
def envelope(node: Node) -> Envelope | None:
    """Where the nonzero entries of the matrices may be. None says nothing."""
    if not is_numeric(node) or node.ndim < 2 or not is_static(node.shape[-2:]) or 0 in node.shape[-2:]:
        return None
    primitive, (rows, columns), last = node.primitive, node.shape[-2:], node.ndim - 1
    within = functools.partial(_operand_envelope, node)
    if uniform_value(node) == 0:
        return Envelope.empty(rows, columns)
    if mask := _mask(node):
        return _mask_envelope(mask, node)
    if (values := _constant_matrix(node)) is not None:
        return Envelope.of((values != 0).reshape(-1, rows, columns).any(0))
    if (carried := carried_axes(node)) is not None and (operand := envelope(node.inputs[0])):
        places = [carried.get(node.inputs[0].ndim - back) for back in (2, 1)]
        return operand if places == [last - 1, last] else operand.T if places == [last, last - 1] else None
    if primitive in _KEEPS_ZERO or (primitive is lax.div_p and node.inputs[1].ndim == 0):
        return within(node.inputs[0])
    if primitive is lax.linalg.cholesky_p and (operand := envelope(node.inputs[0])):
        return operand if operand.bandwidths == (0, 0) else None
    if primitive is result_p and node.producer.primitive is lax.linalg.qr_p and node.index == 1:
        return Envelope.band(0, columns, rows, columns)
    if primitive in SCATTERS and (operand := envelope(node.inputs[0])):
        return _union([operand, _written(node)])
    if primitive in (lax.add_p, lax.sub_p):
        return _union([within(x) for x in node.inputs])
    if primitive is lax.mul_p:
        return _intersection([within(x) for x in node.inputs])
    if primitive is lax.select_n_p:
        mask, cases = _mask(node.inputs[0]), node.inputs[1:]
        sides = [_mask_envelope(x, node) for x in (mask.opposite(), mask)] if mask else []
        sides = sides if len(sides) == len(cases) else [None] * len(cases)
        return _union([_intersection([side, within(x)]) for side, x in zip(sides, cases, strict=True)])
    if primitive is lax.dot_general_p and (factors := matrix_factors(node)):
        left, right = (zeros.T if (zeros := envelope(x)) and flips else zeros for x, flips in factors)
        return left and right and left @ right
    return _rearranged(node)


def _rearranged(node: Node) -> Envelope | None:
    """The envelope of a slice, a padding or a concatenation."""
    primitive, operands, (rows, columns) = node.primitive, node.inputs, node.shape[-2:]
    if primitive not in _REARRANGES or not all(is_static(x.shape[-2:]) for x in operands):
        return None
    known = lambda x: envelope(x) or Envelope.full(*x.shape[-2:])
    if primitive is lax.slice_p and set(node.strides or [1]) == {1} and is_static(node.start_indices):
        return known(operands[0]).placed(-node.start_indices[-2], -node.start_indices[-1], rows, columns)
    if primitive is lax.pad_p and uniform_value(operands[1]) == 0:
        (top, _, row_gaps), (left, _, column_gaps) = node.padding_config[-2:]
        is_plain = is_static([top, left]) and row_gaps == column_gaps == 0
        return known(operands[0]).placed(top, left, rows, columns) if is_plain else None
    if primitive is lax.concatenate_p:
        steps = np.array([x.shape[-2:] for x in operands]) * (node.dimension == node.ndim - np.array([2, 1]))
        corners = np.cumsum(steps, 0) - steps
        return _union([known(x).placed(i, j, rows, columns) for x, (i, j) in zip(operands, corners, strict=True)])
    return None


def _written(scatter: Node) -> Envelope | None:
    """Where a scatter writes, if that is one block or one diagonal at a known place."""
    (_, indices, updates), numbers = scatter.inputs, scatter.dimension_numbers
    indexed, shape = numbers.scatter_dims_to_operand_dims, scatter.shape[-2:]
    if not is_static(indices.shape + updates.shape) or 0 in indices.shape:
        return None
    axes = scatter.ndim - 2, scatter.ndim - 1
    sizes = scattered_window(numbers, scatter.ndim, updates.shape)[-2:]
    rows, columns = (
        run_of(indices, indexed.index(x), scatter.shape[x] - size + 1) if x in indexed else (0, 1, None)
        for x, size in zip(axes, sizes, strict=True)
    )
    if not (rows and columns) or not set(axes).isdisjoint(numbers.operand_batching_dims):
        return None
    (top, *down), (left, *across) = rows, columns
    if down[1] is across[1] is None:
        return Envelope.full(*sizes).placed(top, left, *shape)
    return Envelope.band(left - top, left - top, *shape) if down == across and sizes == [1, 1] else None


def _operand_envelope(node: Node, operand: Node) -> Envelope | None:
    if operand.shape[-2:] == node.shape[-2:]:
        return envelope(operand)
    return Envelope.empty(*node.shape[-2:]) if uniform_value(operand) == 0 else None


def _mask_envelope(mask: _Mask, node: Node) -> Envelope | None:
    row, column = node.ndim - 2, node.ndim - 1
    sign = mask.slopes.get(column, 0)
    if sign not in (-1, 1) or mask.slopes != {row: -sign, column: sign}:
        return None
    # The sum is zero on one diagonal. Each of its signs is that diagonal, or all to one side of it.
    middle, sides, far = -sign * mask.offset, {sign * x for x in mask.signs}, sum(node.shape[-2:])
    lowest = -far if -1 in sides else middle + min(sides)
    highest = far if 1 in sides else middle + max(sides)
    return Envelope.band(lowest, highest, *node.shape[-2:])


def _union(parts: Sequence[Envelope | None]) -> Envelope | None:
    return functools.reduce(Envelope.__or__, filter(None, parts)) if all(parts) else None


def _intersection(parts: Sequence[Envelope | None]) -> Envelope | None:
    return functools.reduce(Envelope.__and__, filter(None, parts)) if any(parts) else None


def matrix_factors(node: Node) -> list[tuple[Node, bool]] | None:
    """The operands of a product of (stacks of) matrices, each with whether it enters transposed."""
    if node.primitive is not lax.dot_general_p or node.ndim < 2:
        return None
    (inner, batch), leading = node.dimension_numbers, tuple(range(node.ndim - 2))
    if any(x.ndim != node.ndim for x in node.inputs) or len(inner[0]) != 1 or set(map(tuple, batch)) != {leading}:
        return None
    return [(node.inputs[0], inner[0][0] == node.ndim - 2), (node.inputs[1], inner[1][0] == node.ndim - 1)]


def kronecker_factors(node: Node) -> list[tuple[Node, dict[int, int]]] | None:
    """The two square factors of a Kronecker product, each with the places of its axes in the product."""
    if node.primitive is not lax.reshape_p or node.dimensions is not None:
        return None
    (product, places), batch = viewed(node.inputs[0]), node.ndim - 2
    shape = node.inputs[0].shape
    if product.primitive is not lax.mul_p or shape[:-4] != node.shape[:-2] or shape[-4:-2] != shape[-2:]:
        return None
    views = [viewed(x) for x in product.inputs]
    views = [(x, {axis: places[place] for axis, place in carried.items()}) for x, carried in views]
    spans = [{place - batch for place in carried.values() if place >= batch} for _, carried in views]
    if spans == [{1, 3}, {0, 2}]:
        views.reverse()
    elif spans != [{0, 2}, {1, 3}]:
        return None
    in_matrix = lambda place: place if place < batch else batch + (place - batch) // 2
    return [(x, {axis: in_matrix(place) for axis, place in carried.items()}) for x, carried in views]
