"""Arrays that are zero but for a few entries, as gradients of lookups and multiples of one-hot vectors are."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from jax import lax

from jaxshape.analysis.axes import index_along
from jaxshape.analysis.cached import analysis
from jaxshape.analysis.constants import uniform_value
from jaxshape.analysis.nbytes import nbytes
from jaxshape.analysis.structure import identity_axes, one_hots, viewed
from jaxshape.ir.graph import Node
from jaxshape.ir.properties import named
from jaxshape.rules.in_place.windows import Window, is_write

SUMS = named("add sub")
SCALINGS = named("div mul neg")
WRITES = named("dynamic_update_slice scatter-add")
VIEWS = named("broadcast_in_dim reshape squeeze transpose")
DEPTH = 8  # operations between a few entries and their reader
SPARSE = 16  # times fewer entries, since each costs a gather from every factor
_MIN_MASKED_BYTES = 4096
_KEEP_A_ZERO = VIEWS | named("convert_element_type neg")

Spans = Mapping[int, tuple[Node, int]]  # the start and the length along some axes


def zeroing(node: Node) -> range:
    """The operands of which a zero makes the result zero."""
    if node.primitive is lax.select_n_p:
        return range(0, 3, 2) if len(node.inputs) == 3 and uniform_value(node.inputs[1]) == 0 else range(0)
    if node.primitive is lax.div_p:
        return range(node.dtype.kind not in "iu")  # integers round, and 0 / 0 is -1
    return range(2 if node.primitive in (lax.mul_p, lax.dot_general_p) else node.primitive in _KEEP_A_ZERO)


def marked_row(mask: Node) -> tuple[int, Node] | None:
    """The axis and the index, if a mask is `arange(n) == index` along one axis."""
    test, axes = viewed(mask)
    for places, axis, _ in one_hots(test):
        if (index := viewed(places)[0]).size == 1 and index.dtype in (np.int32, np.int64):
            return axes[axis], index
    return None


def is_worth_indexing(buffer: Node, spans: Spans) -> bool:
    """Whether to change only what a mask marks. A pass over the whole buffer is fused, and so cheap."""
    marked, whole = math.prod(length for _, length in spans.values()), math.prod(buffer.shape[axis] for axis in spans)
    return nbytes(buffer) >= _MIN_MASKED_BYTES and SPARSE * marked <= whole


@analysis
def support(node: Node) -> Spans:
    """The window outside which it is zero."""
    if node.primitive is lax.eq_p and (row := marked_row(node)):
        return {row[0]: (row[1], 1)}
    if node.primitive is lax.dynamic_slice_p and (pair := identity_axes(node.inputs[0])):
        starts, sizes, axes = Window.of(node)
        is_rows = len(axes) == 1 and axes[0] in pair and starts[0].dtype in (np.int32, np.int64)
        return {at: (starts[axes[0]], sizes[axes[0]]) for at in pair - {*axes} if is_rows}
    found = {}
    for at, operand in ((at, node.inputs[at]) for at in zeroing(node) if support(node.inputs[at])):
        for axis, length in enumerate(node.shape):
            source = index.operands[at] if (index := index_along(node, axis)) else None
            if source is not None and source in support(operand) and operand.shape[source] == length:
                found[axis] = support(operand)[source]
    return found


def is_written(x: Any) -> bool:
    return x.primitive in WRITES and is_write(x) and uniform_value(x.inputs[0]) == 0
