"""The part of a matrix outside which all entries are zero."""

from dataclasses import dataclass

import numpy as np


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

    @property
    def cuts(self) -> tuple[np.ndarray, np.ndarray]:
        """The `k` for which a square matrix `m` has `m[:k, k:] == 0`, and those for which it has `m[k:, :k] == 0`."""
        (starts, stops), each = self._staircase(), np.arange(1, self.columns)
        return each[stops[:-1] <= each], each[starts[1:] >= each]

    def _staircase(self) -> tuple[np.ndarray, np.ndarray]:
        """The starts and stops, widened until neither decreases from one row to the next."""
        return np.minimum.accumulate(self.starts[::-1])[::-1], np.maximum.accumulate(self.stops)
