"""Integers that grow by a fixed amount at each step of a loop."""

from typing import Any, NamedTuple

import numpy as np
from jax import lax

from jaxshape.analysis.constants import uniform_value
from jaxshape.analysis.progressions import progression
from jaxshape.ir.graph import Node
from jaxshape.ir.properties import named
from jaxshape.rules.loops.loop import Loop

_KEEPING_VALUES = named("broadcast_in_dim convert_element_type reshape squeeze")
COMPARISONS = {lax.lt_p: np.less, lax.le_p: np.less_equal, lax.gt_p: np.greater, lax.ge_p: np.greater_equal}


class Line(NamedTuple):
    """`first + slope * position`, where positions count along the scanned axis, whichever way the scan runs."""

    first: int
    slope: int

    def ends(self, length: int) -> tuple[int, int]:
        return self.first, self.first + self.slope * (length - 1)

    def values(self, length: int, like: Node) -> Any:
        """Stacked as a scan would stack the node."""
        positions = lax.broadcasted_iota(like.dtype, (length, *like.shape), 0)
        wrapped = lambda number: np.array(number).astype(like.dtype)
        return positions * wrapped(self.slope) + wrapped(self.first)


def is_integer(node: Node) -> bool:
    return isinstance(dtype := getattr(node.aval, "dtype", None), np.dtype) and dtype.kind in "iu"


def known_integer(node: Any) -> int | None:
    value = uniform_value(node)
    return int(value) if value is not None and value.dtype.kind in "iu" else None


def fitting(line: Line | None, length: int, dtype: Any) -> Line | None:
    limits = np.iinfo(dtype)
    return line if line and all(limits.min <= end <= limits.max for end in line.ends(length)) else None


def _arithmetic(node: Node, operands: list[Any]) -> Line | None:
    if None in operands:
        return None
    match node.primitive.name, operands:
        case "add", [a, b]:
            return Line(a.first + b.first, a.slope + b.slope)
        case "sub", [a, b]:
            return Line(a.first - b.first, a.slope - b.slope)
        case "mul", [a, b] if not (a.slope and b.slope):
            return Line(a.first * b.first, a.first * b.slope + a.slope * b.first)
        case "neg", [a]:
            return Line(-a.first, -a.slope)
    return None


def increment(loop: Loop, carry: Node) -> int | None:
    """By how much an integer carry grows at each step, if that is known."""
    following = loop.next[carry]
    if following.primitive in (lax.add_p, lax.sub_p):
        left, right = following.inputs
        if left is carry and (number := known_integer(right)) is not None:
            return number if following.primitive is lax.add_p else -number
        if right is carry and following.primitive is lax.add_p:
            return known_integer(left)
    return None


def lines(loop: Loop) -> dict[Node, Line]:
    """The single integers of a counted scan that lie on a line and never overflow, and the checks that are settled."""
    length = loop.length
    counted = {x: progression(value) for x, value in loop.xs.items() if x.size == 1}
    found = {x: Line(run.start, run.steps[0]) for x, run in counted.items() if run}
    for carry in loop.carries:
        start, step = known_integer(loop.init[carry]), increment(loop, carry)
        if start is not None and step is not None and carry.size == 1:
            line = Line(start + step * (length - 1), -step) if loop.reverse else Line(start, step)
            if fitting(line, length, carry.dtype):
                found[carry] = line
    for node in loop.nodes:
        if not node.has_results and node.size == 1 and (derived := _line_of(node, found, length)):
            found[node] = derived
    return found


def _line_of(node: Node, found: dict[Node, Line], length: int) -> Line | None:
    operands: list[Any] = [found.get(operand) for operand in node.inputs]
    if node.primitive in COMPARISONS and None not in operands:
        first, last = (
            COMPARISONS[node.primitive](a, b) for a, b in zip(*(x.ends(length) for x in operands), strict=True)
        )
        return Line(int(first), 0) if first == last else None
    if not is_integer(node):
        return None
    if (number := known_integer(node)) is not None:
        return Line(number, 0)
    if node.primitive is lax.select_n_p and operands[0] and node.inputs[0].dtype == bool and len(operands) == 3:
        return operands[1 + operands[0].first]
    line = operands[0] if node.primitive in _KEEPING_VALUES else _arithmetic(node, operands)
    return fitting(line, length, node.dtype)
