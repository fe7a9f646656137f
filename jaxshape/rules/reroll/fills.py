"""Recognizes an array that a loop fills row by row and never reads. Its trips need not wait for each other."""

from typing import NamedTuple

from jax import lax

from jaxshape.analysis.constants import uniform_value
from jaxshape.ir.graph import Node
from jaxshape.rules.reroll.loop import Column, Loop, operands


class Fill(NamedTuple):
    initial: Node
    values: Column
    rows: range


def fill_of(writes: Column, loop: Loop) -> Fill | None:
    first = _written_row(writes[0])
    if first is None:
        return None
    step = 1 if _written_row(writes[1]) == first + 1 else -1
    rows, read = range(first, first + step * loop.trips, step), operands(writes)
    carry = loop.carries.get(read[0])
    if list(map(_written_row, writes)) != list(rows) or carry is None or carry.following != writes:
        return None
    states = {*writes, carry.initial}
    if any(column != writes and not states.isdisjoint(column[-1].inputs) for column in loop.columns):
        return None
    return Fill(carry.initial, read[2 if writes[0].primitive is lax.scatter_p else 1], rows)


def _written_row(node: Node) -> int | None:
    """Which row an operation replaces, if it is a whole one at a known place inside the array."""
    if node.primitive is lax.scatter_p and node.update_jaxpr is None:
        _, index, update = node.inputs
        numbers = node.dimension_numbers
        axes = tuple(numbers.inserted_window_dims), tuple(numbers.scatter_dims_to_operand_dims)
        is_row = axes == ((0,), (0,)) and index.shape == (1,) and update.shape == node.shape[1:]
    elif node.primitive is lax.dynamic_update_slice_p and node.ndim:
        _, update, index, *_ = node.inputs
        is_row = update.shape == (1, *node.shape[1:])
    else:
        return None
    row = uniform_value(index) if is_row else None
    return int(row) if row is not None and 0 <= row < node.shape[0] else None
