"""What one operation means, as a term over its operands."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxshape import compat
from jaxshape.analysis.constants import uniform_value
from jaxshape.analysis.sizes import known_equal, known_nonempty, same_shape
from jaxshape.ir.graph import Node
from jaxshape.ir.precision import precision_of
from jaxshape.rules.products import blocks, selections
from jaxshape.rules.products.terms import Derived, Draft, Sum, Term, aligned, constant, is_widening

_FLOATS = ("bfloat16", "float16", "float32", "float64", "complex64", "complex128")


def define(node: Node) -> Term | None:
    """None if the operation is no sum, product, view or selection."""
    if not is_definable(node) or not all(_is_supported(x.aval) for x in (node, *node.inputs)):
        return None
    read = _DEFINITIONS[node.primitive.name]
    if node.dtype == bool and read not in (_view, _broadcast, _transpose, selections.comparison, selections.reversal):
        return None
    return read(node, Draft(node.dtype))


def is_definable(node: Node) -> bool:
    return node.primitive.name in _DEFINITIONS


def _is_supported(aval: Any) -> bool:
    return compat.is_array(aval) and _is_number(aval.dtype) and known_nonempty(aval.shape)


@functools.cache
def _is_number(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and (dtype.kind in "biu" or dtype.name in _FLOATS)


def _view(node: Node, draft: Draft) -> Term | None:
    """The same elements in the same order."""
    operand = node.inputs[0]
    if node.params.get("dimensions") is not None and node.primitive is lax.reshape_p:
        return _permuted(node, draft, node.dimensions)
    draft.add(operand, axes := draft.axes(operand.shape))
    return draft.term(axes)


def keeps_values(operand: Node, node: Node) -> bool:
    """Whether the number in `operand` is the same in the type of `node`. Otherwise only a mask may pass."""
    return operand.dtype == node.dtype or is_widening(operand.dtype, node.dtype)


def _transpose(node: Node, draft: Draft) -> Term:
    return _permuted(node, draft, node.permutation)


def _permuted(node: Node, draft: Draft, order: Any) -> Term:
    draft.add(node.inputs[0], axes := draft.axes(node.inputs[0].shape))
    return draft.term([axes[axis] for axis in order])


def _broadcast(node: Node, draft: Draft) -> Term:
    axes = draft.axes(node.shape)
    draft.add(node.inputs[0], aligned(node.inputs[0], [axes[target] for target in node.broadcast_dimensions]))
    return draft.term(axes)


def _tile(node: Node, draft: Draft) -> Term:
    draft.add(node.inputs[0], axes := draft.axes(node.inputs[0].shape))
    return draft.term([index for pair in zip(draft.axes(node.reps), axes, strict=True) for index in pair])


def _product(node: Node, draft: Draft, *operands: Any) -> Term:
    axes = draft.axes(node.shape)
    for operand in operands or node.inputs:
        if type(operand) is Derived or uniform_value(operand) != 1:
            draft.add(operand, aligned(operand.node if type(operand) is Derived else operand, axes))
    return draft.term(axes)


def _square(node: Node, draft: Draft) -> Term | None:
    return _product(node, draft, *node.inputs * 2) if node.params.get("y", 2) == 2 else None


def _quotient(node: Node, draft: Draft) -> Term | None:
    """Only by a divisor that is broadcast, which XLA too turns into a product, or by an outer product of such."""
    dividend, divisor = node.inputs
    parts = [_unspread(x) for x in (divisor.inputs if divisor.primitive is lax.mul_p else ())]
    is_smaller = lambda x: not x.ndim or not same_shape(x.shape, node.shape)
    parts = [_unspread(divisor)] if is_smaller(_unspread(divisor)) else parts
    if jnp.issubdtype(node.dtype, jnp.inexact) and parts and all(map(is_smaller, parts)):
        reciprocal = lambda x: 1 / x.astype(computing_type(x.dtype))
        return _product(node, draft, dividend, *(Derived(x, reciprocal) for x in parts))


def _unspread(x: Node) -> Node:
    return x.inputs[0] if x.primitive is lax.broadcast_in_dim_p and not x.broadcast_dimensions else x


def computing_type(dtype: Any) -> Any:
    """Another order has other intermediate values, which a narrow type might not hold."""
    return np.dtype("float32") if dtype.itemsize < 4 and jnp.issubdtype(dtype, jnp.floating) else dtype


def _reduce_sum(node: Node, draft: Draft) -> Term:
    draft.add(node.inputs[0], axes := draft.axes(node.inputs[0].shape))
    # As a matrix product it must not drop to the precision that accelerators give those by default.
    return draft.term([index for axis, index in enumerate(axes) if axis not in node.axes], lax.Precision.HIGHEST)


def _dot(node: Node, draft: Draft) -> Term | None:
    left, right = node.inputs
    others = [x.dtype for x in node.inputs if not keeps_values(x, node)]
    is_promoted = len(others) == 1 and others[0].kind in "biu" and jnp.issubdtype(node.dtype, jnp.inexact)
    if others and not is_promoted:
        return None
    (left_summed, right_summed), (left_batch, right_batch) = node.dimension_numbers
    left_axes = draft.axes(left.shape)
    shared = dict(zip((*right_summed, *right_batch), (*left_summed, *left_batch), strict=True))
    right_axes = [left_axes[shared[at]] if at in shared else draft.index(size) for at, size in enumerate(right.shape)]
    draft.add(left, left_axes)
    draft.add(right, right_axes)
    out = [left_axes[axis] for axis in left_batch]
    out += [index for axis, index in enumerate(left_axes) if axis not in shared.values()]
    out += [index for axis, index in enumerate(right_axes) if axis not in shared]
    return draft.term(out, precision_of(node.params))


def _pointwise_convolution(node: Node, draft: Draft) -> Term | None:
    """With a kernel of one pixel, it is a product along the channels."""
    (image, kernel), specs = node.inputs, node.dimension_numbers
    steps = (*node.window_strides, *node.lhs_dilation, node.feature_group_count, node.batch_group_count)
    is_plain = set(steps) == {1} and not any(map(any, node.padding)) and image.dtype == kernel.dtype == node.dtype
    if is_plain and all(known_equal(kernel.shape[axis], 1) for axis in specs.rhs_spec[2:]):
        batch, outputs, *pixels = draft.axes([node.shape[axis] for axis in specs.out_spec])
        inputs = draft.index(image.shape[specs.lhs_spec[1]])
        arranged = lambda axes, spec: [axes[at] for at in np.argsort(spec)]
        draft.add(image, arranged([batch, inputs, *pixels], specs.lhs_spec))
        draft.add(kernel, arranged([outputs, inputs, *[None] * len(pixels)], specs.rhs_spec))
        return draft.term(arranged([batch, outputs, *pixels], specs.out_spec), precision_of(node.params))


def _sum(node: Node, draft: Draft) -> Term:
    """Whether it may be distributed depends on what its terms turn out to be, so `regions` decides that."""
    signs = {lax.add_p: (1, 1), lax.sub_p: (1, -1), lax.neg_p: (-1,)}[node.primitive]
    pairs = [(x, sign) for x, sign in zip(node.inputs, signs, strict=True) if uniform_value(x) != 0]
    (operands, signs) = zip(*pairs or [(node.inputs[0], 1)], strict=True)
    if signs == (1,):
        return _product(node, draft, *operands)
    if signs == (-1,):
        draft.add(constant(-1, node.dtype), ())
        return _product(node, draft, *operands)
    terms = tuple(_product(node, Draft(node.dtype), operand) for operand in operands)
    draft.add(Sum(terms, signs, is_distributable=False), axes := draft.axes(node.shape))
    return draft.term(axes)


def _select(node: Node, draft: Draft) -> Term | None:
    """`where(mask, x, 0)`. It is a product only if the mask marks places, which `regions` checks."""
    mask, *cases = node.inputs
    if mask.dtype == bool and len(cases) == 2 and uniform_value(cases[0]) == 0:
        return _product(node, draft, mask, cases[1])


_DEFINITIONS: dict[str, Callable[[Node, Draft], Term | None]] = {
    "reshape": _view,
    "squeeze": _view,
    "convert_element_type": _view,  # for these two, `regions` looks at the operand
    "conj": _view,
    "transpose": _transpose,
    "broadcast_in_dim": _broadcast,
    "tile": _tile,
    "mul": _product,
    "square": _square,
    "integer_pow": _square,
    "div": _quotient,
    "reduce_sum": _reduce_sum,
    "dot_general": _dot,
    "conv_general_dilated": _pointwise_convolution,
    "add": _sum,
    "sub": _sum,
    "neg": _sum,
    "select_n": _select,
    "constant": blocks.constant_matrix,
    "eq": selections.comparison,
    "slice": selections.static_slice,
    "dynamic_slice": selections.dynamic_slice,
    "gather": selections.gather,
    "scatter": blocks.update,
    "scatter-add": selections.scatter_add,
    "rev": selections.reversal,
    "dynamic_update_slice": blocks.update,
    "stack": blocks.join,
    "pad": blocks.pad,
    "concatenate": blocks.join,
}
