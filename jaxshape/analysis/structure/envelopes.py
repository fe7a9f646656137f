"""Where a matrix is zero by the way it was built. A matrix is the last two axes of an array."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral

import numpy as np
from jax import lax

from jaxshape.analysis.cached import analysis
from jaxshape.analysis.constants import uniform_value
from jaxshape.analysis.progressions import progression, run_of
from jaxshape.analysis.sizes import is_static
from jaxshape.analysis.structure.masks import Mask, mask_of
from jaxshape.analysis.structure.products import matrix_factors
from jaxshape.analysis.views import is_numeric, varying_axes
from jaxshape.ir.graph import Node, constant_p, result_p
from jaxshape.ir.index_table import lookup
from jaxshape.ir.indexing import Window, indexing
from jaxshape.ir.properties import SCATTERS

_LARGEST_CONSTANT = 2**24  # elements. The zeros of a larger constant are not looked for


@dataclass(frozen=True, eq=False)
class Envelope:
    """Row `i` is zero outside the columns `starts[i]:stops[i]`. A row of zeros has `columns:0`.

    This one form holds diagonal, banded, triangular and block matrices, in space linear in their side.
    """

    starts: np.ndarray
    stops: np.ndarray
    columns: int

    @classmethod
    def between(cls, starts: np.ndarray, stops: np.ndarray, columns: int) -> "Envelope":
        starts, stops = np.clip(starts, 0, columns), np.clip(stops, 0, columns)
        is_empty = starts >= stops
        return cls(np.where(is_empty, columns, starts), np.where(is_empty, 0, stops), columns)

    @classmethod
    def band(cls, lowest: int, highest: int, rows: int, columns: int) -> "Envelope":
        """The band from diagonal `lowest` to diagonal `highest`. The main one is 0, and those above it are positive."""
        return cls.between(np.arange(rows) + lowest, np.arange(rows) + highest + 1, columns)

    @classmethod
    def full(cls, rows: int, columns: int) -> "Envelope":
        return cls.band(-rows, columns, rows, columns)

    @classmethod
    def empty(cls, rows: int, columns: int) -> "Envelope":
        return cls.band(1, 0, rows, columns)

    @classmethod
    def of(cls, is_nonzero: np.ndarray) -> "Envelope":
        columns = is_nonzero.shape[1]
        stops = np.where(is_nonzero.any(1), columns - is_nonzero[:, ::-1].argmax(1), 0)
        return cls.between(is_nonzero.argmax(1), stops, columns)

    def __or__(self, other: "Envelope") -> "Envelope":
        return Envelope(np.minimum(self.starts, other.starts), np.maximum(self.stops, other.stops), self.columns)

    def __and__(self, other: "Envelope") -> "Envelope":
        return self.between(np.maximum(self.starts, other.starts), np.minimum(self.stops, other.stops), self.columns)

    def __matmul__(self, other: "Envelope") -> "Envelope":
        starts, stops = other._staircase()
        return self.between(np.r_[starts, other.columns][self.starts], np.r_[0, stops][self.stops], other.columns)

    @property
    def T(self) -> "Envelope":
        (starts, stops), each = self._staircase(), np.arange(self.columns)
        return self.between(stops.searchsorted(each, "right"), starts.searchsorted(each, "right"), len(starts))

    def placed(self, top: int, left: int, rows: int, columns: int) -> "Envelope":
        """This envelope with its corner at (`top`, `left`) of a matrix of zeros. What sticks out is cut off."""
        source = np.arange(rows) - top
        source = np.where((source >= 0) & (source < len(self.starts)), source, -1)
        starts, stops = np.r_[self.starts, self.columns][source], np.r_[self.stops, 0][source]
        return self.between(starts + left, stops + left, columns)

    @property
    def bandwidths(self) -> tuple[int, int]:
        """How many diagonals below and above the main one may hold an entry."""
        each, is_used = np.arange(len(self.starts)), self.starts < self.stops
        below, above = each - self.starts, self.stops - 1 - each
        return int(below[is_used].max(initial=0)), int(above[is_used].max(initial=0))

    def is_on_diagonal(self, offset: int) -> bool:
        """Whether only this one diagonal may hold an entry."""
        places = np.arange(len(self.starts)) + offset
        return bool(np.all((self.starts >= self.stops) | ((self.starts == places) & (self.stops == places + 1))))

    @property
    def cuts(self) -> tuple[np.ndarray, np.ndarray]:
        """The `k` for which a square matrix `m` has `m[:k, k:] == 0`, and those for which it has `m[k:, :k] == 0`."""
        (starts, stops), each = self._staircase(), np.arange(1, self.columns)
        return each[stops[:-1] <= each], each[starts[1:] >= each]

    def _staircase(self) -> tuple[np.ndarray, np.ndarray]:
        """The starts and stops, widened until neither decreases from one row to the next."""
        return np.minimum.accumulate(self.starts[::-1])[::-1], np.maximum.accumulate(self.stops)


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
    if primitive is lax.linalg.triangular_solve_p and rows == columns and is_diagonal(node.inputs[1]):
        lowest = -rows if node.lower != node.transpose_a else 0
        return Envelope.band(lowest, lowest + rows, rows, columns)
    if primitive is result_p and node.producer.primitive is lax.linalg.qr_p and node.index == 1:
        return Envelope.band(0, columns, rows, columns)
    if primitive in SCATTERS and (operand := envelope(node.inputs[0])):
        return _union([operand, _written(node)])
    if primitive is lax.select_n_p and len(node.inputs) == 3 and node.inputs[0].dtype == bool:
        mask = mask_of(node.inputs[0])
        sides = _mask_envelope(mask.opposite(), node) if mask else None, _moved(node, 0)
        return _union([_intersection([side, _moved(node, at)]) for at, side in enumerate(sides, 1)])
    if primitive.name in ("lt", "le", "eq") and node.inputs[0].primitive is lax.abs_p:
        return _within_distance(node)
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


def _within_distance(test: Node) -> Envelope | None:
    """The band in which a test such as `abs(i - j) <= k` can hold."""
    (difference,), reach = test.inputs[0].inputs, uniform_value(test.inputs[1])
    counted, across = progression(difference), (0,) * (test.ndim - 2)
    if reach is None or not counted or counted.start or counted.steps not in ((*across, 1, -1), (*across, -1, 1)):
        return None
    reach = min(int(reach) - (test.primitive is lax.lt_p), sum(test.shape[-2:]))
    return Envelope.band(-reach, reach, *test.shape[-2:])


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
