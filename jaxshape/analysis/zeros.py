"""Where a matrix is zero by the way it was built. A matrix is the last two axes of an array."""

import functools
from collections.abc import Sequence

import numpy as np
from jax import lax

from jaxshape.analysis.cached import analysis
from jaxshape.analysis.constants import uniform_value
from jaxshape.analysis.envelope import Envelope
from jaxshape.analysis.masks import Mask, mask_of
from jaxshape.analysis.progressions import run_of
from jaxshape.analysis.sizes import is_static
from jaxshape.analysis.structure import carried_axes, is_numeric, matrix_factors
from jaxshape.ir.graph import Node, constant_p, result_p
from jaxshape.ir.properties import SCATTERS, named, scattered_window

_LARGEST_CONSTANT = 2**24  # elements that are worth reading
_KEEPS_ZERO = named("abs conj convert_element_type imag neg real sqrt square")
_REARRANGES = named("slice pad concatenate")


@analysis
def envelope(node: Node) -> Envelope | None:
    """Where the nonzero entries of the matrices may be. None says nothing."""
    if not is_numeric(node) or node.ndim < 2 or not is_static(node.shape[-2:]) or 0 in node.shape[-2:]:
        return None
    primitive, (rows, columns), last = node.primitive, node.shape[-2:], node.ndim - 1
    within = functools.partial(_operand_envelope, node)
    if uniform_value(node) == 0:
        return Envelope.empty(rows, columns)
    if mask := mask_of(node):
        return _mask_envelope(mask, node)
    if primitive is constant_p and node.size <= _LARGEST_CONSTANT:
        return Envelope.of((np.asarray(node.value) != 0).reshape(-1, rows, columns).any(0))
    if (carried := carried_axes(node)) is not None and (operand := envelope(node.inputs[0])):
        places = [carried.get(node.inputs[0].ndim - back) for back in (2, 1)]
        return operand if places == [last - 1, last] else operand.T if places == [last, last - 1] else None
    if primitive in _KEEPS_ZERO or (primitive is lax.div_p and node.inputs[1].ndim == 0):
        return within(node.inputs[0])
    if primitive is lax.linalg.cholesky_p and is_diagonal(node.inputs[0]):
        return envelope(node.inputs[0])
    if primitive is result_p and node.producer.primitive is lax.linalg.qr_p and node.index == 1:
        return Envelope.band(0, columns, rows, columns)
    if primitive in SCATTERS and (operand := envelope(node.inputs[0])):
        return _union([operand, _written(node)])
    if primitive in (lax.add_p, lax.sub_p):
        return _union([within(x) for x in node.inputs])
    if primitive is lax.mul_p:
        return _intersection([within(x) for x in node.inputs])
    if primitive is lax.select_n_p:
        mask, cases = mask_of(node.inputs[0]), node.inputs[1:]
        sides = [_mask_envelope(x, node) for x in (mask.opposite(), mask)] if mask else []
        sides = sides if len(sides) == len(cases) else [None] * len(cases)
        return _union([_intersection([side, within(x)]) for side, x in zip(sides, cases, strict=True)])
    if primitive is lax.dot_general_p and (factors := matrix_factors(node)):
        left, right = (zeros.T if (zeros := envelope(x)) and flips else zeros for x, flips in factors)
        return left and right and left @ right
    return _rearranged(node)


def is_diagonal(node: Node) -> bool:
    return (zeros := envelope(node)) is not None and zeros.bandwidths == (0, 0)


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


def _mask_envelope(mask: Mask, node: Node) -> Envelope | None:
    diagonals, far = mask.diagonals(node.ndim - 2, node.ndim - 1), sum(node.shape[-2:])
    if diagonals is None:
        return None
    lowest, highest = (int(np.clip(x, -far, far)) for x in diagonals)
    return Envelope.band(lowest, highest, *node.shape[-2:])


def _union(parts: Sequence[Envelope | None]) -> Envelope | None:
    return functools.reduce(Envelope.__or__, filter(None, parts)) if all(parts) else None


def _intersection(parts: Sequence[Envelope | None]) -> Envelope | None:
    return functools.reduce(Envelope.__and__, filter(None, parts)) if any(parts) else None
