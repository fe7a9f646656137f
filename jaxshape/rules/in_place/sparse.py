"""A sum with an array that is zero but for a few entries changes those entries alone."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxshape.analysis.nbytes import nbytes
from jaxshape.analysis.parts import bind
from jaxshape.analysis.sizes import is_static
from jaxshape.ir.graph import Node, input_p
from jaxshape.ir.properties import other_axes
from jaxshape.rewrite.rule import rule
from jaxshape.rewrite.values import Value
from jaxshape.rules.in_place.merging import can_merge, has_distinct_places, merged
from jaxshape.rules.in_place.windows import read, stepping, write
from jaxshape.rules.in_place.zeros import (
    DEPTH,
    SCALINGS,
    SUMS,
    WRITES,
    is_worth_indexing,
    is_written,
    support,
    zeroing,
)
from jaxshape.rules.loops.loop import is_in_loop

_MIN_TABLE_BYTES = 2**20  # outside a loop
# What it costs to merge the updates of each place, in entries of a table that a pass gets through in that time.
_MERGE_START = 4096
_MERGE_COST = 8  # for each entry of an update. An index counts as so many entries


def _is_plain_sum(x: Any) -> bool:
    """An entry of a term that the sum broadcasts would stand for many."""
    return x.primitive in SUMS and x.inputs[0].shape == x.inputs[1].shape


def _sparse_terms(x: Any, depth: int = DEPTH) -> list[Any]:
    """The sparse arrays of which `x` is a sum, with scalar weights. None at all if it has other terms."""
    if is_written(x) or support(x.node):
        return [x]
    if _is_plain_sum(x) and depth:
        left = _sparse_terms(x.inputs[0], depth - 1)
        right = left and _sparse_terms(x.inputs[1], depth - 1)
        return right and list({term.node: term for term in left + right}.values())
    arrays = [at for at, y in enumerate(x.node.inputs) if y.ndim] if x.primitive in SCALINGS and depth else []
    return _sparse_terms(x.inputs[arrays[0]], depth - 1) if len(arrays) == 1 and arrays[0] in zeroing(x.node) else []


def _on_entries(x: Any, terms: Sequence[Any], entries: Sequence[Any]) -> Any:
    """Some entries of the sum `x`, from those of its terms, by the operations that the program has."""

    def redone(y: Any, given: Mapping[Node, Any]) -> Any:
        if y.node in given or not y.ndim:
            return given.get(y.node, y)
        return bind(y.node, [redone(operand, given) for operand in y.inputs])[0]

    return redone(x, {term.node: value for term, value in zip(terms, entries, strict=True)})


def _is_sum_of_scatters(x: Any) -> bool:
    """Without weights. XLA itself adds their updates one by one to whatever this sum is added to."""
    is_sum = x.primitive is lax.add_p and all(map(_is_sum_of_scatters, x.inputs))
    is_as_written = x.primitive is lax.scatter_add_p and x.origin.source not in x.context.reordered
    return x.uses == 1 and (is_sum or is_as_written)


def _is_buffer(x: Any) -> bool:
    while x.primitive in WRITES:
        x = x.inputs[0]
    return x.primitive is input_p


def _pays(total: Any, term: Any) -> bool:
    """A sum with a mask is fused into its readers, so only a buffer that a loop may overwrite gains."""
    if term.primitive is lax.scatter_add_p and total.dtype.itemsize < 4 and total.dtype.kind not in "iu":
        return False  # XLA widens the whole table for a scatter
    if not is_in_loop(total):
        return term.primitive is lax.scatter_add_p and _is_buffer(total) and term.uses == 1
    return is_written(term) or (is_worth_indexing(total.node, support(term.node)) and _is_buffer(total))


def _row_gradient(rows: Any) -> Any:
    total = lambda table, at: lax.scan(lambda s, i: (jnp.sin(s + rows(table, i)), None), table[0], at)[0].sum()
    return jax.grad(total)


@rule(
    SUMS,
    family="in_place",
    fires=(_row_gradient(lambda table, i: table[i]), "f32[64, 8]", "i32[4]"),
    skips=(stepping(lambda b, i: b + (jnp.arange(1024) < i)), "f32[1024]", "i32[4]"),
)
def add_written_entry(x: Value) -> Any:
    """To add zeros with a few entries, as in w + c one_hot(i) or the derivative of a read, is to add to those.

    The steps to one entry are summed first, and it is added to once.
    """
    if not _is_plain_sum(x) or not is_static(x.shape) or not (is_in_loop(x) or nbytes(x.node) >= _MIN_TABLE_BYTES):
        return None
    left, right = map(_sparse_terms, x.inputs)
    if bool(left) == bool(right) or (left and x.primitive is lax.sub_p):
        return None
    (total, sparse), terms = x.inputs[:: -1 if left else 1], left or right
    if not all(_pays(total, term) for term in terms):
        return None
    step = lambda entries: _on_entries(sparse, terms, entries)
    signed = step if x.primitive is lax.add_p else lambda entries: -step(entries)
    if all(term.primitive is not lax.scatter_add_p for term in terms):
        return _add_windows(total, terms, signed)
    is_apart = len(terms) == 1 and has_distinct_places(terms[0])
    if is_apart or x.dtype.kind in "iu" or (x.primitive is lax.add_p and _is_sum_of_scatters(sparse)):
        return _add_in_turn(total, terms, signed)
    scatters = [term if term.primitive is lax.scatter_add_p else _as_scatter(term) for term in terms]
    if not can_merge(scatters):
        return "steps that overlap in part would be added one by one, and each be rounded"
    entries = sum(scatter.inputs[2].size + _MERGE_COST * scatter.inputs[1].size for scatter in scatters)
    if _MERGE_START + _MERGE_COST * len(terms) * entries <= x.size:
        for scatter, (indices, updates, changed) in zip(scatters, merged(scatters, signed), strict=True):
            (total,) = bind(scatter.node, [total, indices, updates], **changed)
        return total


def _as_scatter(term: Any) -> Any:
    entries, starts = _window(term)
    axes = tuple(axis for axis, size in enumerate(entries.shape) if size < term.shape[axis])
    numbers = lax.ScatterDimensionNumbers(tuple(range(term.ndim)), (), axes)
    indices = jnp.stack([starts[axis] for axis in axes])
    return lax.scatter_add(jnp.zeros_like(term), indices, entries, numbers, mode="clip")


def _add_in_turn(total: Any, terms: Sequence[Any], step: Any) -> Any:
    alone = lambda term, entries: step([entries if other is term else jnp.zeros_like(entries) for other in terms])
    for term in terms:
        if term.primitive is lax.scatter_add_p:
            (total,) = bind(term.node, [total, term.inputs[1], alone(term, term.inputs[2])])
        else:
            total = _add_windows(total, [term], lambda entries, term=term: alone(term, *entries))
    return total


def _add_windows(total: Any, terms: Sequence[Any], step: Any) -> Any:
    """An entry gets its whole step from the first window that holds it. So one_hot(i) - one_hot(j) cancels exactly."""
    windows = list(map(_window, terms))
    for at, (entries, starts) in enumerate(windows):
        seen = [_seen_from(*window, starts, entries.shape, total.shape) for window in windows]
        update = step([x if is_inside is True else jnp.where(is_inside, x, 0) for x, is_inside in seen])
        for _, is_done in seen[:at]:
            update = jnp.where(is_done, 0, update)
        total = write(total, read(total, starts, update.shape) + update, starts)
    return total


def _seen_from(
    entries: Any, starts: Sequence[Any], corner: Sequence[Any], shape: Sequence[int], whole: Sequence[int]
) -> tuple[Any, Any]:
    """The entries of one window at the places of another, and which of those places it holds."""
    is_inside: Any = True
    for axis, (own, size, length) in enumerate(zip(entries.shape, shape, whole, strict=True)):
        if own == size and (size == length or starts[axis] is corner[axis]):
            continue
        start, other = (jnp.clip(x[axis], 0, length - n).astype(np.int32) for x, n in ((starts, own), (corner, size)))
        places = other - start + lax.iota(np.int32, size)
        is_inside &= lax.expand_dims((places >= 0) & (places < own), other_axes(len(shape), [axis]))
        entries = jnp.take(entries, places, axis, mode="clip") if own > 1 else entries
    return jnp.broadcast_to(entries, shape), is_inside


def _window(term: Any) -> tuple[Any, list[Any]]:
    """The entries outside which it is zero, and where they start."""
    if term.primitive is lax.dynamic_update_slice_p:
        return term.inputs[1], list(term.inputs[2:])
    spans = support(term.node)
    dtype = np.result_type(*(start.dtype for start, _ in spans.values()))
    start = lambda axis: term.view(spans[axis][0]).reshape(()) if axis in spans else 0
    starts = [jnp.asarray(start(axis), dtype) for axis in range(term.ndim)]
    return read(term, starts, [spans[axis][1] if axis in spans else n for axis, n in enumerate(term.shape)]), starts
