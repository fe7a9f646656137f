"""Products with an identity of which a few entries are set, at places that need not be known: rotations and swaps."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxshape.analysis.sizes import is_static
from jaxshape.analysis.structure import identity_axes, viewed
from jaxshape.analysis.structure.definitions import computing_type, definition
from jaxshape.rewrite.rule import rule
from jaxshape.rewrite.values import Value

_MAX_ENTRIES = 8
_ROWS_FOR_AN_ENTRY = 4  # at least


class _Entry(NamedTuple):
    row: Any
    column: Any
    value: Any


def _rotated(a: Any, i: Any, x: Any) -> Any:
    return jnp.eye(len(a)).at[i, i].set(jnp.cos(x)).at[i, i + 1].set(jnp.sin(x)) @ a


@rule(
    lax.dot_general_p,
    family="contractions",
    fires=(_rotated, "f32[32, 32]", "i32[]", "f32[]"),
    skips=(_rotated, "f32[4, 4]", "i32[]", "f32[]"),
)
def update_rows_for_rotation(product: Value) -> Any:
    """g a differs from a only in the rows where g differs from the identity, as for a Givens or Jacobi rotation."""
    inner, batch = product.dimension_numbers
    if batch[0] or len(inner[0]) != 1 or any(x.dtype != product.dtype for x in product.inputs):
        return None
    for side, matrix in enumerate(product.inputs):
        axis = inner[side][0]
        if matrix.primitive is lax.transpose_p:
            matrix, axis = matrix.inputs[0], matrix.permutation[axis]
        if (sets := _sets_on_identity(matrix)) and definition(product.node):
            entries = [_Entry(at[1 - axis], at[axis], value) for x in sets for at, value in _entries(x)]
            other = jnp.moveaxis(product.inputs[1 - side], inner[1 - side][0], -side)
            return _applied(entries, other, -side % other.ndim)


def _sets_on_identity(matrix: Value) -> list[Value]:
    """The scatters that made the matrix, last one first. Empty if they are not few."""
    sets: list[Value] = []
    while len(sets) <= _MAX_ENTRIES and _sets_entries(matrix):
        sets.append(matrix)
        matrix = matrix.inputs[0]
    count = sum(x.inputs[2].size for x in sets)
    is_few = 0 < count <= _MAX_ENTRIES and _ROWS_FOR_AN_ENTRY * count <= matrix.shape[0]
    return sets if is_few and identity_axes(matrix) else []


def _sets_entries(x: Value) -> bool:
    is_set = x.primitive is lax.scatter_p and x.update_jaxpr is None and x.mode != lax.GatherScatterMode.CLIP
    is_plain = is_set and x.ndim == 2 and x.inputs[1].dtype == np.int32 and is_static((*x.shape, *x.inputs[1].shape))
    return is_plain and x.dimension_numbers[:3] == ((), (0, 1), (0, 1))


def _entries(scatter: Value) -> Iterator[tuple[list[Any], Any]]:
    """A place that stands in several entries, as `i` does in `[i, i]` and `[i, j]`, is one value where it can be."""
    _, indices, values = scatter.inputs
    parts = indices.inputs if indices.primitive is lax.concatenate_p else [indices] * 2
    sources = [scatter.view(viewed(part.node)[0]) for part in parts]
    for at in np.ndindex(values.shape):
        is_known = not at and all(x.ndim == 0 for x in sources)
        yield sources if is_known else [indices[(*at, 0)], indices[(*at, 1)]], values[at]


def _applied(entries: Sequence[_Entry], x: Any, axis: int) -> Any:
    """An entry counts if it is inside, and no later one, which stands before it, has its place."""
    wide, result = computing_type(x.dtype), x
    line = lambda place: lax.dynamic_index_in_dim(x, place, axis, False, allow_negative_indices=False).astype(wide)
    counts = []
    for at, (row, column, _) in enumerate(entries):
        is_free = ((row != other.row) | (column != other.column) for other in entries[:at])
        counts.append(functools.reduce(jnp.logical_and, is_free, (column >= 0) & (column < x.shape[axis])))
    for row in {id(entry.row): entry.row for entry in entries}.values():
        total: Any = 0
        keeps_one: Any = True
        for entry, is_counted in zip(entries, counts, strict=True):
            is_here = is_counted & (entry.row == row)
            total += jnp.where(is_here, entry.value.astype(wide) * line(entry.column), 0)
            keeps_one &= ~(is_here & (entry.column == row))
        changed = (total + jnp.where(keeps_one, line(row), 0)).astype(x.dtype)
        result = result.at[(slice(None),) * axis + (row,)].set(changed, mode="drop", wrap_negative_indices=False)
    return result
