"""Scatters, which XLA runs as a loop over their indices."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxshape import compat
from jaxshape.analysis.constants import reads_hoisted
from jaxshape.analysis.evaluation import known_array
from jaxshape.backends.cpu.lowering import Limits, cpu_lowering
from jaxshape.backends.kernels.keys import has_keys
from jaxshape.ir.properties import COMBINERS, SCATTERS, other_axes
from jaxshape.rewrite.values import Value

_UPDATES = {"scatter": lambda _, new: new, **COMBINERS}
_MAX_SPARSITY = 4  # elements of the operand for each update, since these rules read all of the operand


def _window_axes(scatter: Value) -> list[int]:
    numbers = scatter.dimension_numbers
    return other_axes(scatter.ndim, numbers.inserted_window_dims, numbers.operand_batching_dims)


def _is_dense(scatter: Value, limits: Limits) -> bool:
    """Whether it writes much of its operand, in whole windows of the axes that are not indexed."""
    updates, numbers = scatter.inputs[2], scatter.dimension_numbers
    window = [updates.shape[axis] for axis in numbers.update_window_dims]
    is_whole = window == [scatter.shape[axis] for axis in _window_axes(scatter)]
    is_plain = not numbers.operand_batching_dims and set(numbers.scatter_dims_to_operand_dims) == set(
        numbers.inserted_window_dims
    )
    is_large = updates.size >= max(limits["scatter_min_size"], scatter.size / _MAX_SPARSITY)
    return is_whole and is_plain and is_large and bool(numbers.inserted_window_dims)


def _fill_columns(x: Array, columns: Any) -> Array:
    return jnp.zeros((len(x), 2 * x.shape[1])).at[:, columns].set(x)


@cpu_lowering(
    SCATTERS,
    family="layout",
    numerics="exact",
    fires=(lambda x: _fill_columns(x, np.arange(128) * 7 % 256), "f32[1024, 128]"),
    skips=(lambda x: _fill_columns(x, np.arange(128) // 2), "f32[1024, 128]"),
)
def scatter_as_gather(scatter: Value, limits: Limits) -> Any:
    """A batched scatter at distinct, constant indices is a gather through the inverse table."""
    operand, indices, updates = scatter.inputs
    numbers, windows = scatter.dimension_numbers, _window_axes(scatter)
    is_set_with_function = scatter.primitive.name == "scatter" and scatter.update_jaxpr is not None
    if (
        is_set_with_function
        or not has_keys(scatter.dtype)
        or scatter.dtype == np.bool_
        or not _is_dense(scatter, limits)
    ):
        return None
    indexed = list(numbers.inserted_window_dims)
    if (
        scatter.size < limits["inverse_table_min_size"]
        or math.prod(scatter.shape[: indexed[0]]) < limits["inverse_table_min_batch"]
    ):
        return None
    if indexed != list(range(indexed[0], indexed[-1] + 1)) or (table := known_array(indices.node)) is None:
        return None
    lengths = [scatter.shape[axis] for axis in indexed]
    places = table.reshape(-1, len(indexed))[:, np.argsort(numbers.scatter_dims_to_operand_dims)].astype(np.int64)
    if (places < 0).any() or (places >= lengths).any():
        return "an index is out of bounds"
    source: Any = np.full(lengths, -1, np.int32)
    source[tuple(places.T)] = np.arange(len(places))
    if (source >= 0).sum() < len(places):
        return "an index is repeated"
    if reads_hoisted(indices.node):  # then the table is built at run time, once for the whole batch
        columns = indices.reshape(-1, len(indexed)).astype(np.int32).T
        at = tuple(columns[column] for column in np.argsort(numbers.scatter_dims_to_operand_dims).tolist())
        source = jnp.full(lengths, -1, np.int32).at[at].set(lax.iota(np.int32, len(places)), unique_indices=True)
    before, after = list(numbers.update_window_dims[: indexed[0]]), list(numbers.update_window_dims[indexed[0] :])
    scattered = other_axes(updates.ndim, numbers.update_window_dims)
    rows = lax.transpose(updates, before + scattered + after)
    rows = rows.reshape(*scatter.shape[: indexed[0]], -1, *scatter.shape[indexed[-1] + 1 :])
    new = rows.at[(slice(None),) * indexed[0] + (source.clip(0).astype(np.uint32),)].get(mode="promise_in_bounds")
    is_set = (source >= 0).reshape([1 if axis in windows else size for axis, size in enumerate(scatter.shape)])
    return jnp.where(is_set, _UPDATES[scatter.primitive.name](operand, new), operand)


def _segment_sums(x: Array, segments: Array) -> Array:
    return jax.ops.segment_sum(x, segments, 8)


@cpu_lowering(
    SCATTERS,
    family="layout",
    numerics="exact",
    fires=(jax.vmap(_segment_sums, (0, None)), "f32[32, 512]", "i32[512]"),
    skips=(_segment_sums, "f32[512, 32]", "i32[512]"),
)
def scatter_whole_rows(scatter: Value, limits: Limits) -> Any:
    """A batched scatter writes strided columns. With the batch last, each index writes one contiguous row."""
    operand, indices, updates = scatter.inputs
    numbers, windows = scatter.dimension_numbers, _window_axes(scatter)
    if not _is_dense(scatter, limits):
        return None
    indexed = list(numbers.inserted_window_dims)
    strided = math.prod(scatter.shape[axis] for axis in windows if axis < indexed[-1])
    contiguous = math.prod(scatter.shape[indexed[-1] + 1 :])
    if strided < limits["scatter_min_batch"] or contiguous >= limits["scatter_min_batch"]:
        return None
    scattered = other_axes(updates.ndim, numbers.update_window_dims)
    moved = lax.ScatterDimensionNumbers(
        update_window_dims=tuple(range(len(scattered), updates.ndim)),
        inserted_window_dims=tuple(range(len(indexed))),
        scatter_dims_to_operand_dims=tuple(map(indexed.index, numbers.scatter_dims_to_operand_dims)),
    )
    operands = (
        lax.transpose(operand, indexed + windows),
        indices,
        lax.transpose(updates, [*scattered, *numbers.update_window_dims]),
    )
    result = compat.bind(scatter.primitive, operands, {**scatter.params, "dimension_numbers": moved})
    return lax.transpose(result, np.argsort(indexed + windows).tolist())
