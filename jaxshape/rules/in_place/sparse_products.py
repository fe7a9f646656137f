"""A product with an array that is zero but for a few written entries needs its other factor at those alone."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxshape.analysis.cached import analysis
from jaxshape.analysis.parts import bind
from jaxshape.ir.graph import Node
from jaxshape.ir.properties import ELEMENTWISE
from jaxshape.rewrite.rule import rule
from jaxshape.rewrite.values import Value
from jaxshape.rules.in_place import windows
from jaxshape.rules.in_place.merging import can_merge, has_distinct_places, merged
from jaxshape.rules.in_place.zeros import DEPTH, SCALINGS, SPARSE, SUMS, VIEWS, is_written, zeroing
from jaxshape.rules.loops.loop import is_in_loop


def _picked_gradient(a: Any, b: Any, i: Any) -> Any:
    return jax.grad(lambda a: jnp.tanh(a @ b)[i, i].sum())(a)


@rule(
    SUMS | SCALINGS | {lax.select_n_p},
    family="in_place",
    gain="none",
    fires=(_picked_gradient, "f32[64, 8]", "f32[8, 64]", "i32[4]"),
    skips=(_picked_gradient, "f32[64, 8]", "f32[8, 64]", "i32[512]"),
)
def multiply_before_scatter(x: Value) -> Any:
    """scatter(zeros, i, u) y = scatter(zeros, i, u y[i]), so that y is needed at those places alone.

    The updates of one place are summed first, as written: they may cancel, or be added to a large value next.
    """
    region = _scaled_write(x.node)
    if not region or x.dtype.itemsize < 4 or not (region[0].primitive is lax.scatter_add_p or is_in_loop(x)):
        return None
    written, reads = x.view(region[0]), [operand for node in region for operand in node.inputs]
    updates = windows.update_of(written)
    factors = [y for node in region[1:] for y in node.inputs if y not in region]
    if SPARSE * updates.size > x.size or any(x.view(node).uses != reads.count(node) for node in region[:-1]):
        return None
    operands = written.inputs
    changed: dict[str, Any] = {}
    if written.primitive is lax.scatter_add_p and x.dtype.kind not in "iu" and not has_distinct_places(written):
        if not can_merge([written]):
            return None
        ((indices, updates, changed),) = merged([written], lambda sums: sums[0])
        operands[1] = indices
    values = {y: windows.read_like(written, x.view(y)) if y.ndim else x.view(y) for y in factors}
    values[written.node] = updates
    for node in region[1:]:
        (values[node],) = bind(node, [values[y] for y in node.inputs])
    operands[windows.update_place(written)] = values[x.node]
    return bind(written.node, operands, **changed)[0]


@analysis
def _scaled_write(node: Node) -> tuple[Node, ...]:
    """A write into zeros, and the operations that are linear in it, up to this one. Empty if it is no such."""
    if is_written(node):
        return (node,)
    if node.primitive not in multiply_before_scatter.primitives:
        return ()
    regions = {at: found for at, x in enumerate(node.inputs) if (found := _scaled_write(x)) and x.shape == node.shape}
    if node.primitive in SUMS:
        is_linear = len(regions) == 2 and regions[0][0] is regions[1][0]
    else:
        operands = {2} if node.primitive is lax.select_n_p else {0, 1}
        is_linear = len(regions) == 1 and regions.keys() <= operands.intersection(zeroing(node))
    region = (*dict.fromkeys(x for found in regions.values() for x in found), node)
    return region if is_linear and len(region) <= DEPTH and not _may_divide_by_counts(node) else ()


def _may_divide_by_counts(node: Node) -> bool:
    """Then 0 / 0 marks the mean of an empty segment, and must stay."""
    factors = [_unviewed(x) for x in node.inputs if not _scaled_write(x)]
    divisors = [x.inputs[1] for x in (node, *factors) if x.primitive is lax.div_p and x.inputs[1].ndim]
    return not all(x.shape == node.shape and _is_of_pairs(x) for x in divisors)


def _unviewed(node: Node) -> Node:
    return _unviewed(node.inputs[0]) if node.primitive in VIEWS else node


@analysis
def _is_of_pairs(node: Node) -> bool:
    """Whether it is computed for all pairs of rows, as scores and distances are."""
    if node.primitive not in ELEMENTWISE:
        return node.primitive in (lax.dot_general_p, lax.reduce_sum_p) and node.ndim > 1
    whole = [x for x in node.inputs if x.shape == node.shape]
    return not whole or any(map(_is_of_pairs, whole))
