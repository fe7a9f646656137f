"""What a Python loop collected in a list or an array, taken in one piece from the scan that it became."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxshape.analysis.constants import uniform_value
from jaxshape.ir.properties import named
from jaxshape.passes.reroll.labels import offsets
from jaxshape.rewrite.rule import rule
from jaxshape.rewrite.values import Value

_RESHAPES = named("squeeze reshape broadcast_in_dim")
_MIN_ROWS = 4


@rule(
    named("stack concatenate"),
    numerics="exact",
    gain="none",
    stage="first",
    fires=(lambda x: jnp.stack([-x[0], x[1], x[2], x[3], x[4]], 1), "f32[6, 2]"),
    skips=(lambda x: jnp.stack([x[0], x[2], x[1], x[3], x[5]]), "f32[6, 2]"),
)
def join_rows_at_once(join: Value) -> Any:
    """Neighbouring rows of one array, joined in order or in reverse, are one slice of it."""
    parts, is_stack = join.inputs, join.primitive.name == "stack"
    axis = join.axis if is_stack else join.dimension
    runs = _runs(parts) if len(parts) >= _MIN_ROWS else []
    if not any(len(run) >= _MIN_ROWS for run in runs):
        return None
    blocks = []
    for run in runs:
        shape = run[0].shape
        if len(run) < _MIN_ROWS:
            blocks += [lax.expand_dims(x, [axis]) if is_stack else x for x in run]
            continue
        (array, first), (_, last) = _row_of(run[0]), _row_of(run[-1])
        rows = lax.slice_in_dim(array, min(first, last), max(first, last) + 1)
        block = jnp.moveaxis((rows if first < last else lax.rev(rows, [0])).reshape(len(run), *shape), 0, axis)
        blocks.append(block if is_stack else block.reshape(*shape[:axis], len(run) * shape[axis], *shape[axis + 1 :]))
    return lax.concatenate(blocks, axis)


def _runs(parts: Sequence[Value]) -> list[list[Value]]:
    runs, direction = [[parts[0]]], 0
    for (before, (array, row)), (part, (other, next_row)) in itertools.pairwise((x, _row_of(x)) for x in parts):
        step = next_row - row if other is array and part.shape == before.shape else 0
        if abs(step) == 1 and direction in (0, step):
            runs[-1].append(part)
            direction = step
        else:
            runs.append([part])
            direction = 0
    return runs


def _row_of(x: Value) -> tuple[Any, int]:
    """The array of which `x` is one whole row, in any shape, and which row. Else None and 0."""
    while x.primitive in _RESHAPES and x.size == x.inputs[0].size and _keeps_order(x):
        x = x.inputs[0]
    if x.primitive is lax.slice_p and x.shape == (1, *x.inputs[0].shape[1:]) and (starts := offsets(x.node)):
        return (x.inputs[0], starts[0]) if isinstance(starts[0], int) else (None, 0)
    return None, 0


def _keeps_order(x: Value) -> bool:
    axes = x.params.get("broadcast_dimensions", ())
    return list(axes) == sorted(axes) and (x.primitive is not lax.reshape_p or x.dimensions is None)


def _scattered(u: Any, i: Any, fill: float) -> Any:
    return lax.dynamic_update_slice(jnp.full(8, fill), u, [i])


@rule(
    lax.add_p,
    stage="first",
    gain="none",
    fires=(lambda x, u, i: x + _scattered(u, i, 0.0), "f32[8]", "f32[2]", "i32[]"),
    skips=(lambda x, u, i: x + _scattered(u, i, 1.0), "f32[8]", "f32[2]", "i32[]"),
)
def add_within_window(total: Value) -> Any:
    """Adding an array that is zero outside a window changes only that window. Gradients of indexing do this."""
    for whole, padded in itertools.permutations(total.inputs):
        if padded.primitive is lax.dynamic_update_slice_p and padded.uses == whole.uses == 1:
            zeros, update, *starts = padded.inputs
            if uniform_value(zeros.node) == 0 and whole.shape == padded.shape == total.shape:
                window = lax.dynamic_slice(whole, starts, update.shape, allow_negative_indices=False)
                return lax.dynamic_update_slice(whole, window + update, starts, allow_negative_indices=False)
