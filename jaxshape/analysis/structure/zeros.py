"""Where a matrix is zero by the way it was built. A matrix is the last two axes of an array."""

import functools
from collections.abc import Sequence
from numbers import Integral

import numpy as np
from jax import lax

from jaxshape.analysis.cached import analysis
from jaxshape.analysis.constants import uniform_value
from jaxshape.analysis.progressions import run_of
from jaxshape.analysis.sizes import is_static
from jaxshape.analysis.structure.envelopes import Envelope
from jaxshape.analysis.structure.masks import Mask, mask_of
from jaxshape.analysis.structure.products import matrix_factors
from jaxshape.analysis.views import is_numeric, varying_axes
from jaxshape.ir.graph import Node, constant_p, result_p
from jaxshape.ir.index_table import lookup
from jaxshape.ir.indexing import Window, indexing
from jaxshape.ir.properties import SCATTERS

_LARGEST_CONSTANT = 2**24  # elements. The zeros of a larger constant are not looked for


@analysis
def envelope(node: Node) -> Envelope | None:
    """The region outside which each matrix of the array is zero. None if nothing is known."""
    if not is_numeric(node) or node.ndim < 2 or not is_static(node.shape[-2:]) or 0 in node.shape[-2:]:
        return None
    primitive, (rows, columns) = node.primitive, node.shape[-2:]
    if uniform_value(node) == 0:
        return Envelope.empty(rows, columns)
    if mask := mask_of(node):
        return _mask_envelope(mask, node)
    if primitive is constant_p and node.size <= _LARGEST_CONSTANT:
        return Envelope.of((np.asarray(node.value) != 0).reshape(-1, rows, columns).any(0))
    if primitive is lax.div_p and varying_axes(node.inputs[1]) >= {node.ndim - 2, node.ndim - 1}:
        return None  # the divisor may be zero in the same places
    if primitive is lax.linalg.cholesky_p and is_diagonal(node.inputs[0]):
        return envelope(node.inputs[0])
    if primitive is result_p and node.producer.primitive is lax.linalg.qr_p and node.index == 1:
        return Envelope.band(0, columns, rows, columns)
    if primitive in SCATTERS and (operand := envelope(node.inputs[0])):
        return _union([operand, _written(node)])
    if primitive is lax.select_n_p and len(node.inputs) == 3 and (mask := mask_of(node.inputs[0])):
        sides = enumerate((mask.opposite(), mask), 1)
        return _union([_intersection([_mask_envelope(side, node), _moved(node, at)]) for at, side in sides])
    if primitive is lax.dot_general_p and (factors := matrix_factors(node)):
        left, right = (zeros.T if (zeros := envelope(x)) and flips else zeros for x, flips in factors)
        return left and right and left @ right
    return _intersection([_union([_moved(node, at) for at in group]) for group in indexing(node).zeros])


def is_diagonal(node: Node) -> bool:
    return (zeros := envelope(node)) is not None and zeros.bandwidths == (0, 0)


def _moved(node: Node, at: int) -> Envelope | None:
    """The region of the result that reads nonzero entries of operand `at`, as far as the index table shows it."""
    operand, shape = node.inputs[at], node.shape[-2:]
    if uniform_value(operand) == 0:
        return Envelope.empty(*shape)
    indices = [x for axis in (node.ndim - 2, node.ndim - 1) if (x := indexing(node).to(axis))]
    axes, last = [index.operands[at] for index in indices], operand.ndim - 1
    if set(axes) != {last - 1, last} or not is_static(operand.shape[-2:]):
        return None
    zeros = envelope(operand)
    if all(index.is_parallel for index in indices):
        zeros = zeros.T if zeros and axes[0] == last else zeros
        return zeros if zeros and (len(zeros.starts), zeros.columns) == shape else None
    windows = [(index.windows[at] if index.windows else None) or Window() for index in indices]
    if axes[0] == last or any(x != Window(offset=x.offset) or not isinstance(x.offset, Integral) for x in windows):
        return None
    return (zeros or Envelope.full(*operand.shape[-2:])).placed(-windows[0].offset, -windows[1].offset, *shape)


def _written(scatter: Node) -> Envelope | None:
    """Where a scatter writes, if that is one block or one diagonal at a known place."""
    (_, indices, updates), found = scatter.inputs, lookup(scatter)
    if not is_static(indices.shape + updates.shape) or 0 in indices.shape:
        return None
    axes, shape = (scatter.ndim - 2, scatter.ndim - 1), scatter.shape[-2:]
    indexed, sizes = found.indexed, found.window[-2:]
    rows, columns = (
        run_of(indices, indexed.index(x), scatter.shape[x] - size + 1) if x in indexed else (0, 1, None)
        for x, size in zip(axes, sizes, strict=True)
    )
    if not (rows and columns) or not set(axes).isdisjoint(found.batch):
        return None
    (top, *down), (left, *across) = rows, columns
    if down[1] is across[1] is None:
        return Envelope.full(*sizes).placed(top, left, *shape)
    return Envelope.band(left - top, left - top, *shape) if down == across and sizes == (1, 1) else None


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
