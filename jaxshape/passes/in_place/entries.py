"""In a loop, work on a whole buffer shrinks to the entries that change."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxshape.analysis.constants import uniform_value
from jaxshape.analysis.sizes import is_static
from jaxshape.analysis.structure import viewed
from jaxshape.ir.graph import input_p
from jaxshape.passes.in_place import windows
from jaxshape.passes.in_place.windows import is_write, read, stepping, write
from jaxshape.passes.loops.loop import is_in_loop
from jaxshape.rewrite.rule import rule
from jaxshape.rewrite.values import Value


def _masked(change: Any, buffer: Any, mask: Any, is_kept: bool) -> Any:
    """A write on `buffer` that happens only where `mask` equals `is_kept`, or None."""
    if change.primitive is lax.dynamic_update_slice_p:
        _, update, *starts = change.inputs
        wanted = read(mask, starts, update.shape) if mask.ndim else mask
        cases = read(buffer, starts, update.shape), update
        return write(buffer, lax.select_n(wanted, *cases[:: 1 if is_kept else -1]), starts)
    numbers, indices = change.dimension_numbers, windows.droppable_indices(change)
    axes = dict(zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims, strict=True))
    source, varying = viewed(mask.node)
    if not axes.keys() >= set(varying.values()):
        return None
    places = [axes[axis] for axis in varying.values()]
    wanted = mask.view(source).reshape([source.shape[axis] for axis in varying]).transpose(np.argsort(places))
    wanted = lax.broadcast_in_dim(wanted.astype(bool) == is_kept, indices.shape, sorted(places))
    return windows.scatter_dropping(change, buffer, jnp.where(wanted, indices, -1), change.inputs[2])


@rule(
    lax.select_n_p,
    numerics="exact",
    fires=(stepping(lambda b, i: jnp.where(i > 2, b.at[i].set(1), b)), "f32[64, 8]", "i32[4]"),
    skips=(stepping(lambda b, i: jnp.where(i > 2, b.at[i].set(1), -b)), "f32[64, 8]", "i32[4]"),
)
def select_written_entry(x: Value) -> Any:
    """To choose between a buffer and that buffer with an entry written is to choose what to write."""
    mask, *cases = x.inputs
    if len(cases) != 2 or not is_in_loop(x):
        return None
    for is_kept, (old, new) in ((True, cases), (False, cases[::-1])):
        if chain := windows.writes_between(old, new):
            for change in chain:
                if (old := _masked(change, old, mask, is_kept)) is None:
                    return "the choice differs between the entries that one index writes"
            return old


def _marked_row(mask: Value) -> tuple[int, Value] | None:
    """The axis and the index, if a mask is `arange(n) == index` along one axis."""
    test, places = viewed(mask.node)
    if test.primitive is not lax.eq_p:
        return None
    for (positions, spanned), (index, _) in itertools.permutations(map(viewed, test.inputs)):
        is_range = positions.primitive is lax.iota_p and positions.dimension in spanned
        if is_range and index.size == 1 and index.dtype in (np.int32, np.int64):
            return places[spanned[positions.dimension]], mask.view(index).reshape(())
    return None


@rule(
    lax.select_n_p,
    numerics="exact",
    fires=(stepping(lambda b, i: jnp.where(jnp.arange(64)[:, None] == i, 1, b)), "f32[64, 32]", "i32[4]"),
    skips=(stepping(lambda b, i: jnp.where(jnp.arange(64)[:, None] <= i, 1, b)), "f32[64, 32]", "i32[4]"),
)
def write_marked_row(x: Value) -> Any:
    """To choose new values where `arange(n) == i`, and a carried buffer elsewhere, is to write its row i."""
    mask, *cases = x.inputs
    if len(cases) != 2 or cases[0].primitive is not input_p or not is_in_loop(x) or not is_static(x.shape):
        return None
    if not (row := _marked_row(mask)):
        return None
    (buffer, new), (axis, index) = cases, row
    is_large = x.size * x.dtype.itemsize >= 4 * windows.MIN_BUFFER_BYTES and x.shape[axis] >= 4 * windows.MIN_WINDOWS
    if is_large and buffer.uses == 1:
        old, new = (lax.dynamic_slice_in_dim(y, index, 1, axis, allow_negative_indices=False) for y in (buffer, new))
        update = jnp.where((index >= 0) & (index < x.shape[axis]), new, old)
        return lax.dynamic_update_slice_in_dim(buffer, update, index, axis, allow_negative_indices=False)


def _is_plain_sum(x: Any) -> bool:
    """An entry of a term that the sum broadcasts would stand for many."""
    return x.primitive is lax.add_p and x.inputs[0].shape == x.inputs[1].shape


def _sparse_terms(x: Any, depth: int = 8) -> list[Any]:
    """The writes into zeros that `x` is the sum of. None at all if it has other terms."""
    if _is_plain_sum(x) and depth:
        left, right = (_sparse_terms(term, depth - 1) for term in x.inputs)
        return left + right if left and right else []
    is_additive = x.primitive in (lax.dynamic_update_slice_p, lax.scatter_add_p)
    return [x] if is_additive and is_write(x) and uniform_value(x.inputs[0]) == 0 else []


def _row_gradient(rows: Any) -> Any:
    total = lambda table, at: lax.scan(lambda s, i: (jnp.sin(s + rows(table, i)), None), table[0], at)[0].sum()
    return jax.grad(total)


@rule(
    lax.add_p,
    stage=("first", "main"),
    fires=(_row_gradient(lambda table, i: table[i]), "f32[64, 8]", "i32[4]"),
    skips=(_row_gradient(lambda table, i: table.sum(0)), "f32[64, 8]", "i32[4]"),
)
def add_written_entry(x: Value) -> Any:
    """To add zeros with an entry written, as the derivative of a read does, is to add to that entry."""
    if not is_in_loop(x) or not _is_plain_sum(x):
        return None
    left, right = map(_sparse_terms, x.inputs)
    if bool(left) == bool(right):
        return None
    total = x.inputs[bool(left)]
    for term in left or right:
        if term.primitive is lax.scatter_add_p:
            total = lax.scatter_add_p.bind(total, *term.inputs[1:], **term.params)
        else:
            _, update, *starts = term.inputs
            total = write(total, read(total, starts, update.shape) + update, starts)
    return total
