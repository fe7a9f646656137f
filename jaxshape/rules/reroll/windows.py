"""Recognizes trips that each read another part of one array, however they were cut from it."""

from collections.abc import Container, Sequence
from typing import NamedTuple

from jaxshape.analysis.cuts import cut_of
from jaxshape.ir.graph import Node
from jaxshape.rules.reroll.loop import Column, is_invariant


class Windows(NamedTuple):
    array: Node
    starts: Sequence[tuple[int, ...]]  # for each trip
    sizes: tuple[int, ...]


def windows_of(column: Column, inside: Container[Node]) -> Windows | None:
    """None unless all are parts of one size of one array, which is not made `inside` the loop."""
    first = cut_of(column[0])
    if first is None or first.array in inside or is_invariant(column):
        return None
    starts = []
    for window in map(cut_of, column):
        if window is None or window.array is not first.array or window.sizes != first.sizes:
            return None
        starts.append(window.start)
    return Windows(first.array, starts, first.sizes)
