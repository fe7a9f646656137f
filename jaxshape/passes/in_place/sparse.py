"""A sum with an array that is zero but for a few entries changes those entries alone."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxshape.analysis.parts import bind
from jaxshape.analysis.sizes import is_static
from jaxshape.ir.graph import input_p
from jaxshape.memory.sizes import nbytes
from jaxshape.passes.in_place.windows import all_of, read, stepping, write
from jaxshape.passes.in_place.zeros import (
    DEPTH,
    SCALINGS,
    SUMS,
    WRITES,
    is_worth_indexing,
    is_written,
    support,
    zeroing,
)
from jaxshape.passes.loops.loop import is_in_loop
from jaxshape.rewrite.rule import rule
from jaxshape.rewrite.values import Value

_MIN_TABLE_BYTES = 2**20  # outside a loop

Scale = Callable[[Any], Any]


def _is_plain_sum(x: Any) -> bool:
    """An entry of a term that the sum broadcasts would stand for many."""
    return x.primitive in SUMS and x.inputs[0].shape == x.inputs[1].shape


def _sparse_terms(x: Any, scale: Scale, depth: int = DEPTH) -> list[tuple[Any, Scale]]:
    """The sparse terms that `x` is the sum of, each with what scales it. None at all if it has other terms."""
    if is_written(x) or support(x.node):
        return [(x, scale)]
    if _is_plain_sum(x) and depth:
        left = _sparse_terms(x.inputs[0], scale, depth - 1)
        right = left and _sparse_terms(x.inputs[1], lambda y: scale(_signed(x, y)), depth - 1)
        return right and left + right
    arrays = [at for at, y in enumerate(x.node.inputs) if y.ndim] if x.primitive in SCALINGS and depth else []
    if len(arrays) == 1 and arrays[0] in zeroing(x.node):
        scaled = lambda update: scale(bind(x.node, [update if y.ndim else y for y in x.inputs])[0])
        return _sparse_terms(x.inputs[arrays[0]], scaled, depth - 1)
    return []


def _signed(total: Any, second: Any) -> Any:
    return second if total.primitive is lax.add_p else -second


def _is_buffer(x: Any) -> bool:
    while x.primitive in WRITES:
        x = x.inputs[0]
    return x.primitive is input_p


def _pays(total: Any, term: Any) -> bool:
    """A sum with a mask is fused into its readers, so only a buffer that a loop may overwrite gains."""
    if term.primitive is lax.scatter_add_p and total.dtype.itemsize < 4 and total.dtype.kind not in "iu":
        return False  # small steps to one entry would each be rounded away
    if not is_in_loop(total):
        return term.primitive is lax.scatter_add_p and _is_buffer(total) and term.uses == 1
    return is_written(term) or (is_worth_indexing(total.node, support(term.node)) and _is_buffer(total))


def _row_gradient(rows: Any) -> Any:
    total = lambda table, at: lax.scan(lambda s, i: (jnp.sin(s + rows(table, i)), None), table[0], at)[0].sum()
    return jax.grad(total)


@rule(
    SUMS,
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
    spans = support(term.node)
    dtype = np.result_type(*(start.dtype for start, _ in spans.values()))
    start = lambda axis: term.view(spans[axis][0]).reshape(()) if axis in spans else 0
    starts = [jnp.asarray(start(axis), dtype) for axis in range(term.ndim)]
    return read(term, starts, [spans[axis][1] if axis in spans else n for axis, n in enumerate(term.shape)]), starts
