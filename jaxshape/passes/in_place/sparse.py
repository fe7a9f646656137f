"""Arrays that are zero but for a few entries, as gradients of lookups and multiples of one-hot vectors are."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxshape.analysis.axes import passage_to
from jaxshape.analysis.cached import analysis
from jaxshape.analysis.constants import uniform_value
from jaxshape.analysis.masks import identity_axes
from jaxshape.analysis.parts import bind
from jaxshape.analysis.sizes import is_static
from jaxshape.ir.graph import Node, input_p
from jaxshape.ir.properties import ELEMENTWISE, named
from jaxshape.memory.sizes import nbytes
from jaxshape.passes.in_place import windows
from jaxshape.passes.in_place.windows import Window, all_of, is_write, marked_row, read, stepping, write
from jaxshape.passes.loops.loop import is_in_loop
from jaxshape.rewrite.rule import rule
from jaxshape.rewrite.values import Value

_SUMS = named("add sub")
_SCALINGS = named("div mul neg")
_WRITES = named("dynamic_update_slice scatter-add")
_VIEWS = named("broadcast_in_dim reshape squeeze transpose")
_KEEP_A_ZERO = _VIEWS | named("convert_element_type neg")
_DEPTH = 8  # operations between a few entries and their reader
_SPARSE = 16  # times fewer entries, since each costs a gather from every factor
_MIN_TABLE_BYTES = 2**20  # outside a loop

Scale = Callable[[Any], Any]


def _zeroing(node: Node) -> range:
    """The operands of which a zero makes the result zero."""
    if node.primitive is lax.select_n_p:
        return range(0, 3, 2) if len(node.inputs) == 3 and uniform_value(node.inputs[1]) == 0 else range(0)
    if node.primitive is lax.div_p:
        return range(node.dtype.kind not in "iu")  # integers round, and 0 / 0 is -1
    return range(2 if node.primitive in (lax.mul_p, lax.dot_general_p) else node.primitive in _KEEP_A_ZERO)


@analysis
def _support(node: Node) -> Mapping[int, tuple[Node, int]]:
    """For some axes, the start and the length of the window outside which it is zero."""
    if node.primitive is lax.eq_p and (row := marked_row(node)):
        return {row[0]: (row[1], 1)}
    if node.primitive is lax.dynamic_slice_p and (pair := identity_axes(node.inputs[0])):
        starts, sizes, axes = Window.of(node)
        is_rows = len(axes) == 1 and axes[0] in pair and starts[0].dtype in (np.int32, np.int64)
        return {at: (starts[axes[0]], sizes[axes[0]]) for at in pair - {*axes} if is_rows}
    found = {}
    for at, operand in ((at, node.inputs[at]) for at in _zeroing(node) if _support(node.inputs[at])):
        for axis, length in enumerate(node.shape):
            source = passage.operands[at] if (passage := passage_to(node, axis)) else None
            if source is not None and source in _support(operand) and operand.shape[source] == length:
                found[axis] = _support(operand)[source]
    return found


def _is_written(x: Any) -> bool:
    return x.primitive in _WRITES and is_write(x) and uniform_value(x.inputs[0]) == 0


def _is_plain_sum(x: Any) -> bool:
    """An entry of a term that the sum broadcasts would stand for many."""
    return x.primitive in _SUMS and x.inputs[0].shape == x.inputs[1].shape


def _sparse_terms(x: Any, scale: Scale, depth: int = _DEPTH) -> list[tuple[Any, Scale]]:
    """The sparse terms that `x` is the sum of, each with what scales it. None at all if it has other terms."""
    if _is_written(x) or _support(x.node):
        return [(x, scale)]
    if _is_plain_sum(x) and depth:
        left = _sparse_terms(x.inputs[0], scale, depth - 1)
        right = left and _sparse_terms(x.inputs[1], lambda y: scale(_signed(x, y)), depth - 1)
        return right and left + right
    arrays = [at for at, y in enumerate(x.node.inputs) if y.ndim] if x.primitive in _SCALINGS and depth else []
    if len(arrays) == 1 and arrays[0] in _zeroing(x.node):
        scaled = lambda update: scale(bind(x.node, [update if y.ndim else y for y in x.inputs])[0])
        return _sparse_terms(x.inputs[arrays[0]], scaled, depth - 1)
    return []


def _signed(total: Any, second: Any) -> Any:
    return second if total.primitive is lax.add_p else -second


def _is_buffer(x: Any) -> bool:
    while x.primitive in _WRITES:
        x = x.inputs[0]
    return x.primitive is input_p


def _pays(total: Any, term: Any) -> bool:
    """A sum with a mask is fused into its readers, so only a buffer that a loop may overwrite gains."""
    if term.primitive is lax.scatter_add_p and total.dtype.itemsize < 4 and total.dtype.kind not in "iu":
        return False  # small steps to one entry would each be rounded away
    if not is_in_loop(total):
        return term.primitive is lax.scatter_add_p and _is_buffer(total) and term.uses == 1
    share = np.prod([length / term.shape[axis] for axis, (_, length) in _support(term.node).items()])
    is_large = nbytes(total.node) >= 4 * windows.MIN_BUFFER_BYTES and _SPARSE * share <= 1
    return _is_written(term) or (is_large and _is_buffer(total))


def _row_gradient(rows: Any) -> Any:
    total = lambda table, at: lax.scan(lambda s, i: (jnp.sin(s + rows(table, i)), None), table[0], at)[0].sum()
    return jax.grad(total)


@rule(
    _SUMS,
    stage=("first", "main"),
    fires=(_row_gradient(lambda table, i: table[i]), "f32[64, 8]", "i32[4]"),
    skips=(stepping(lambda b, i: b + (jnp.arange(1024) < i)), "f32[1024]", "i32[4]"),
)
def add_written_entry(x: Value) -> Any:
    """To add zeros with a few entries, as in w + c one_hot(i) or the derivative of a read, is to add to those."""
    if not _is_plain_sum(x) or not is_static(x.shape) or not (is_in_loop(x) or nbytes(x.node) >= _MIN_TABLE_BYTES):
        return None
    left, right = _sparse_terms(x.inputs[0], lambda y: y), _sparse_terms(x.inputs[1], functools.partial(_signed, x))
    total = x.inputs[bool(left)]
    if bool(left) == bool(right) or (left and x.primitive is lax.sub_p):
        return None
    if all(_pays(total, term) for term, _ in left or right):
        return _added(total, left or right)


def _added(total: Any, terms: Sequence[tuple[Any, Scale]]) -> Any:
    """Terms with the same window are added to each other first: in one_hot(i) - one_hot(j) they cancel exactly."""
    steps: list[tuple[Any, list[Any]]] = []
    for term, scale in terms:
        if term.primitive is lax.scatter_add_p:
            (total,) = bind(term.node, [total, term.inputs[1], scale(term.inputs[2])])
            continue
        entries, starts = _window(term)
        update = scale(entries)
        for at, (earlier, places) in enumerate(steps):
            if earlier.shape == update.shape:
                meets = all_of([jnp.equal(*pair) for pair in zip(places, starts, strict=True)])
                steps[at], update = (jnp.where(meets, earlier + update, earlier), places), jnp.where(meets, 0, update)
        steps.append((update, starts))
    for update, starts in steps:
        total = write(total, read(total, starts, update.shape) + update, starts)
    return total


def _window(term: Any) -> tuple[Any, list[Any]]:
    """The entries outside which it is zero, and where they start."""
    if term.primitive is lax.dynamic_update_slice_p:
        return term.inputs[1], list(term.inputs[2:])
    support = _support(term.node)
    dtype = np.result_type(*(start.dtype for start, _ in support.values()))
    start = lambda axis: term.view(support[axis][0]).reshape(()) if axis in support else 0
    starts = [jnp.asarray(start(axis), dtype) for axis in range(term.ndim)]
    return read(term, starts, [support[axis][1] if axis in support else n for axis, n in enumerate(term.shape)]), starts


def _picked_gradient(a: Any, b: Any, i: Any) -> Any:
    return jax.grad(lambda a: jnp.tanh(a @ b)[i, i].sum())(a)


@rule(
    _SUMS | _SCALINGS | {lax.select_n_p},
    gain="none",
    fires=(_picked_gradient, "f32[64, 8]", "f32[8, 64]", "i32[4]"),
    skips=(_picked_gradient, "f32[64, 8]", "f32[8, 64]", "i32[512]"),
)
def multiply_before_scatter(x: Value) -> Any:
    """scatter(zeros, i, u) y = scatter(zeros, i, u y[i]), so that y is needed at those places alone."""
    region = _scaled_write(x.node)
    if not region or x.dtype.itemsize < 4 or not (region[0].primitive is lax.scatter_add_p or is_in_loop(x)):
        return None
    written, reads = x.view(region[0]), [operand for node in region for operand in node.inputs]
    updates = windows.update_of(written)
    factors = [y for node in region[1:] for y in node.inputs if y not in region]
    if _SPARSE * updates.size <= x.size and all(x.view(node).uses == reads.count(node) for node in region[:-1]):
        values = {y: windows.read_like(written, x.view(y)) if y.ndim else x.view(y) for y in factors}
        values[written.node] = updates
        for node in region[1:]:
            (values[node],) = bind(node, [values[y] for y in node.inputs])
        return bind(written.node, windows.with_update(written, values[x.node]))[0]


@analysis
def _scaled_write(node: Node) -> tuple[Node, ...]:
    """A write into zeros, and the operations that are linear in it, up to this one. Empty if it is no such."""
    if _is_written(node):
        return (node,)
    if node.primitive not in multiply_before_scatter.primitives:
        return ()
    regions = {at: found for at, x in enumerate(node.inputs) if (found := _scaled_write(x)) and x.shape == node.shape}
    if node.primitive in _SUMS:
        is_linear = len(regions) == 2 and regions[0][0] is regions[1][0]
    else:
        operands = {2} if node.primitive is lax.select_n_p else {0, 1}
        is_linear = len(regions) == 1 and regions.keys() <= operands.intersection(_zeroing(node))
    region = (*dict.fromkeys(x for found in regions.values() for x in found), node)
    return region if is_linear and len(region) <= _DEPTH and not _may_divide_by_counts(node) else ()


def _may_divide_by_counts(node: Node) -> bool:
    """Then 0 / 0 marks the mean of an empty segment, and must stay."""
    factors = [_unviewed(x) for x in node.inputs if not _scaled_write(x)]
    divisors = [x.inputs[1] for x in (node, *factors) if x.primitive is lax.div_p and x.inputs[1].ndim]
    return not all(x.shape == node.shape and _is_of_pairs(x) for x in divisors)


def _unviewed(node: Node) -> Node:
    return _unviewed(node.inputs[0]) if node.primitive in _VIEWS else node


@analysis
def _is_of_pairs(node: Node) -> bool:
    """Whether it is computed for all pairs of rows, as scores and distances are."""
    if node.primitive not in ELEMENTWISE:
        return node.primitive in (lax.dot_general_p, lax.reduce_sum_p) and node.ndim > 1
    whole = [x for x in node.inputs if x.shape == node.shape]
    return not whole or any(map(_is_of_pairs, whole))
