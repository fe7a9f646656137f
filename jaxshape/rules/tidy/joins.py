"""Simplifies joins, which are concatenations and stacks, and the splits that undo them."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxshape.analysis.sizes import known_zero
from jaxshape.ir.properties import named
from jaxshape.rewrite.values import Operation, Value
from jaxshape.rules.tidy import tidying_rule
from jaxshape.rules.tidy.slices import Span, sliced, spans_of

_MOST_OPERANDS = 64  # XLA compiles a very wide join slowly, which is why `jnp.concatenate` nests them
_UNDONE = {"split": "concatenate", "stack": "unstack", "unstack": "stack"}


def _axis(x: Any) -> int:
    return x.params.get("axis", x.params.get("dimension"))


@tidying_rule(
    lax.concatenate_p,
    family="joins",
    fires=(lambda x: jnp.vstack([jnp.vstack([x, -x]), x]), "f32[2, 2]"),
    skips=(lambda x: jnp.vstack([jnp.hstack([x, -x]), jnp.hstack([-x, x])]), "f32[2, 2]"),
)
def flatten_joins(join: Value) -> Any:
    """Merges nested concatenations along one axis, and drops the operands that are empty along it."""
    axis, operands = join.dimension, join.inputs
    is_nested = lambda x: x.primitive is lax.concatenate_p and x.dimension == axis and x.uses == 1
    flat = [part for x in operands for part in (x.inputs if is_nested(x) else [x])]
    flat = flat if len(flat) <= _MOST_OPERANDS else operands
    parts = [x for x in flat if not known_zero(x.shape[axis])] or flat[:1]
    if len(parts) == 1:
        return parts[0]
    if tuple(x.node for x in parts) != join.node.inputs:
        return lax.concatenate(parts, axis)


@tidying_rule(
    named("concatenate stack"),
    family="joins",
    fires=(lambda x: jnp.stack([x] * 3), "f32[2]"),
    skips=(lambda x: jnp.stack([x, x, -x]), "f32[2]"),
)
def broadcast_for_join_of_copies(join: Value) -> Any:
    """Replaces a concatenation or a stack of one repeated value by a broadcast."""
    first, *others = join.inputs
    if others and all(x is first for x in others):
        return jnp.repeat(jnp.expand_dims(first, _axis(join)), 1 + len(others), _axis(join)).reshape(join.shape)


def _along(spans: Sequence[Span], axis: int, span: Span) -> list[Span]:
    """Returns `spans` with the one for `axis` replaced."""
    return [*spans[:axis], span, *spans[axis + 1 :]]


def _split_spans(split: Any) -> list[list[Span]]:
    whole = [Span(0, size) for size in split.inputs[0].shape]
    starts = itertools.accumulate(split.sizes[:-1], initial=0)
    return [_along(whole, split.axis, span) for span in map(Span, starts, split.sizes)]


@tidying_rule(
    lax.split_p,
    family="joins",
    fires=(lambda x: jnp.split(x, 2)[1], "f32[4]"),
    skips=(lambda x: jnp.split(x, 2), "f32[4]"),
)
def slice_for_split(split: Operation) -> Any:
    """Replaces a split of which one piece is used by a slice. `jacfwd` and `hessian` split even into a single piece."""
    if sum(split.used) == 1:
        pieces = zip(_split_spans(split), split.used, strict=True)
        return [sliced(split.inputs[0], spans) if is_used else None for spans, is_used in pieces]


def _as_slice(x: Value) -> tuple[Value, list[Span]] | None:
    if x.producer.primitive is lax.split_p:
        return x.producer.inputs[0], _split_spans(x.producer)[x.params["index"]]
    return (x.inputs[0], spans_of(x)) if x.primitive is lax.slice_p else None


@tidying_rule(
    lax.concatenate_p,
    family="joins",
    fires=(lambda x: jnp.concatenate(jnp.split(x, [2])), "f32[5]"),
    skips=(lambda x: jnp.concatenate([x[2:], x[:2]]), "f32[5]"),
)
def cancel_join_of_slices(join: Value) -> Any:
    """Replaces a concatenation of neighbouring slices of one array by a single slice."""
    axis, pieces = join.dimension, map(_as_slice, join.inputs)
    if (first := next(pieces)) is None or any(span.stride != 1 for span in first[1]):
        return None
    source, spans = first
    for piece in pieces:
        if piece is None or piece[0] is not source:
            return None
        length = piece[1][axis].length
        if piece[1] != _along(spans, axis, Span(spans[axis].limit, length)):
            return None
        spans[axis] = spans[axis]._replace(length=spans[axis].length + length)
    return sliced(source, spans)


@tidying_rule(
    named("split stack unstack"),
    family="joins",
    fires=(lambda x: jnp.stack(jnp.unstack(x)), "f32[2, 2]"),
    skips=(lambda x: jnp.stack(jnp.unstack(x), 1), "f32[2, 2]"),
)
def cancel_split_and_join(x: Any) -> Any:
    """Drops a `split`, `stack` or `unstack` that exactly undoes the operation before it."""
    inner = x.inputs[0].producer
    if inner.primitive.name != _UNDONE[x.primitive.name] or _axis(inner) != _axis(x):
        return None
    if x.primitive.name == "stack":
        return inner.inputs[0] if tuple(layer.node for layer in inner.results) == x.node.inputs else None
    if [aval.shape for aval in x.node.avals] == [operand.shape for operand in inner.inputs]:
        return inner.inputs
