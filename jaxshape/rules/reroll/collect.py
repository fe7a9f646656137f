"""Takes the results that a Python loop collected in a list from the rolled scan in one piece."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxshape.analysis.cuts import row_of
from jaxshape.ir.properties import named
from jaxshape.rewrite.rule import rule
from jaxshape.rewrite.values import Value

_MIN_ROWS = 4
_MIN_SHARING = 8


@rule(
    named("stack concatenate"),
    family="reroll",
    numerics="exact",
    gain="none",
    fires=(lambda x: jnp.stack([-x[0], x[1], x[2], x[3], x[4]], 1), "f32[6, 2]"),
    skips=(lambda x: jnp.stack([x[0], x[2], x[1], x[3], x[5]]), "f32[6, 2]"),
)
def join_rows_at_once(join: Value) -> Any:
    """Neighbouring rows of one array, joined in order or in reverse, are one slice of it."""
    parts, is_stack = join.inputs, join.primitive.name == "stack"
    axis = join.axis if is_stack else join.dimension
    runs = _runs(parts)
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
    """Returns the array of which `x` is a row, and which row. Returns None and 0 if it is no row."""
    array, row = row_of(x.node) or (None, 0)
    return array and x.view(array), row


def _running_sums(xs: Any) -> Any:
    sums = lax.scan(lambda total, x: (total + x,) * 2, xs[0], xs)[1]
    return [sums[i] for i in range(len(xs))]


@rule(
    lax.slice_p,
    family="reroll",
    numerics="exact",
    gain="none",
    platforms=["cpu"],
    fires=(_running_sums, "f32[12, 2]"),
    skips=(_running_sums, "f32[3, 2]"),
)
def share_kernel_between_rows(row: Value) -> Any:
    """Many rows of a scan's result are taken by one kernel. XLA would compile one for each constant index."""
    (stack,) = row.inputs
    if stack.producer.primitive is lax.scan_p and stack.uses >= _MIN_SHARING and (found := row_of(row.node)):
        # XLA folds a scalar into the kernel, barrier or not, and passes anything larger as an operand.
        hidden = lax.optimization_barrier(np.array([found[1], 0], np.int32))[0]
        return lax.dynamic_slice_in_dim(stack, hidden, 1, allow_negative_indices=False)
