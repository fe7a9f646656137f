"""Reads an array under a one-hot mask by a gather, so that only the marked entry of each row is computed."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxshape.analysis.parts import bind
from jaxshape.analysis.structure.support import DynamicRange, support
from jaxshape.ir.graph import Node
from jaxshape.ir.properties import ELEMENTWISE, other_axes
from jaxshape.rewrite.rule import rule
from jaxshape.rewrite.values import Value
from jaxshape.rules.in_place.skipping import MIN_ENTRIES, computed_factors, gradient_of, sparse_steps
from jaxshape.rules.in_place.writes import SPARSE


def _marked_axes(x: Value) -> Iterator[tuple[int, DynamicRange]]:
    """Yields the long axes along which each row of an array has one entry that may be non-zero, and its place."""
    for axis, marked in sorted(support(x).items(), reverse=True):
        if isinstance(marked, DynamicRange) and marked.rows and x.shape[axis] >= SPARSE:
            yield axis, marked


def _gathered(x: Any, axis: int, marked: DynamicRange) -> tuple[Any, Any, Any]:
    """Returns the marked entries of `x`, which lack `axis`, and their indices and dimension numbers."""
    (own, rows), starts = zip(*sorted(marked.rows), strict=True), x.view(marked.start)
    starts = lax.slice(starts, [0] * starts.ndim, [size if at in own else 1 for at, size in enumerate(starts.shape)])
    places = lax.squeeze(starts, other_axes(starts.ndim, own)).transpose(np.argsort(rows))[..., None]
    windows = tuple(at for at, kept in enumerate(other_axes(x.ndim, [axis])) if kept not in rows)
    numbers = windows, (axis,), (axis,), tuple(sorted(rows)), tuple(range(len(rows)))
    sizes = [1 if at in (axis, *rows) else size for at, size in enumerate(x.shape)]
    places = places.astype(np.int32) if places.dtype == np.uint32 else places
    entries = lax.gather(x, places, lax.GatherDimensionNumbers(*numbers), sizes, mode="fill", fill_value=0)
    return entries, places, lax.ScatterDimensionNumbers(*numbers)


@rule(
    lax.reduce_sum_p,
    family="points",
    gain="none",
    fires=(lambda x: jnp.trace(jnp.exp(x)), "f32[64, 64]"),
    skips=(jnp.trace, "f32[64, 64]"),
)
def pick_diagonal_for_trace(total: Value) -> Any:
    """sum(f(x) one_hot(i)) = sum(f(x)[i]). JAX writes a trace with such a mask, which computes all of f(x)."""
    (masked,) = total.inputs
    # A gradient reads f(x) too, but only through gathers.
    is_gathered = lambda x: any(y.primitive is lax.gather_p for y in x.users_within(ELEMENTWISE | {lax.gather_p}))
    for axis, marked in _marked_axes(masked):
        factors = [total.view(x) for x in computed_factors(masked.node) if x.primitive in ELEMENTWISE]
        if axis in total.axes and masked.uses == 1 and any(x.uses == 1 or is_gathered(x) for x in factors):
            return lax.reduce_sum(lax.expand_dims(_gathered(masked, axis, marked)[0], [axis]), total.axes)


_marked_gradient = lambda w, x, i: gradient_of(lambda y: (y * jax.nn.one_hot(i, y.shape[1])).sum(1))(w, x)


@rule(
    lax.dot_general_p,
    family="in_place",
    gain="none",
    fires=(_marked_gradient, "f32[64, 64]", "f32[256, 64]", "i32[256]"),
    skips=(_marked_gradient, "f32[64, 4]", "f32[256, 64]", "i32[256]"),
)
def scatter_marked_entries(x: Value) -> Any:
    """A factor such as one_hot(i) f(y) becomes a scatter of one entry for each row, so f(y) is needed only there."""
    for side, factor in enumerate(operands := x.inputs):
        for axis, marked in _marked_axes(factor):
            if factor.size >= MIN_ENTRIES and computed_factors(factor.node):
                operands[side] = _as_scatter(factor, axis, marked)
                return bind(x.node, operands)[0]


def _as_scatter(x: Value, axis: int, marked: DynamicRange) -> Any:
    """Returns an equal array: the marked entries, computed from those of the operands, scattered into zeros."""
    values: dict[Node, Any] = {}
    gathered = lambda y: _gathered(jnp.broadcast_to(x.view(y), x.shape), axis, marked)[0] if y.ndim else x.view(y)
    for node in sparse_steps(x.node):
        if node.primitive is lax.eq_p and support(node).get(axis) == marked:  # true wherever the scatter writes
            values[node] = jnp.ones_like(gathered(node))
        else:
            (values[node],) = bind(node, [values[y] if y in values else gathered(y) for y in node.inputs])
    _, places, numbers = _gathered(x, axis, marked)
    return lax.scatter_add(jnp.zeros_like(x), places, values[x.node], numbers, mode="drop")
