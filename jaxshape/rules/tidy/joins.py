"""Concatenations and stacks: what they need not hold, and the slices and splits that undo them."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxshape.analysis.sizes import known_at_most, known_equal, known_zero
from jaxshape.ir.properties import named
from jaxshape.rewrite.rule import rule
from jaxshape.rewrite.values import Operation, Value
from jaxshape.rules.tidy.slices import Span, is_plain_slice, sliced, spans_of

_MOST_OPERANDS = 64  # XLA compiles a very wide join slowly, which is why `jnp.concatenate` nests them


@rule(
    lax.concatenate_p,
    family="joins",
    numerics="exact",
    gain="none",
    fires=(lambda x, y: lax.concatenate([x, y], 0), "f32[0, 2]", "f32[3, 2]"),
    skips=(lambda x, y: lax.concatenate([x, y], 1), "f32[0, 2]", "f32[0, 4]"),
)
def drop_empty_operands(join: Value) -> Any:
    """An operand adds nothing only if it is empty along the joined axis."""
    kept = [x for x in join.inputs if not known_zero(x.shape[join.dimension])] or join.inputs[:1]
    if len(kept) == 1 or len(kept) < len(join.inputs):
        return _joined(kept, join.dimension)


def _joined(parts: Sequence[Any], axis: int) -> Any:
    return parts[0] if len(parts) == 1 else lax.concatenate(parts, axis)


@rule(
    lax.concatenate_p,
    family="joins",
    numerics="exact",
    gain="none",
    fires=(lambda x: jnp.vstack([jnp.vstack([x, -x]), x]), "f32[2, 2]"),
    skips=(lambda x: jnp.vstack([jnp.hstack([x, -x]), jnp.hstack([-x, x])]), "f32[2, 2]"),
)
def flatten_joins(join: Value) -> Any:
    """A join of joins along the same axis is one."""
    is_nested = lambda x: x.primitive is lax.concatenate_p and x.dimension == join.dimension and x.uses == 1
    operands = join.inputs
    if any(map(is_nested, operands)):
        parts = [part for x in operands for part in (x.inputs if is_nested(x) else [x])]
        if len(parts) <= _MOST_OPERANDS:
            return lax.concatenate(parts, join.dimension)


@rule(
    named("concatenate stack"),
    family="joins",
    numerics="exact",
    gain="none",
    fires=(lambda x: jnp.stack([x] * 3), "f32[2]"),
    skips=(lambda x: jnp.stack([x, x, -x]), "f32[2]"),
)
def broadcast_for_join_of_copies(join: Value) -> Any:
    """Copies of one value, side by side, are a broadcast of it."""
    first, *others = join.inputs
    if others and all(x is first for x in others):
        axis = join.params.get("axis", join.params.get("dimension"))
        return jnp.repeat(jnp.expand_dims(first, axis), 1 + len(others), axis).reshape(join.shape)


def _along(spans: Sequence[Span], axis: int, span: Span) -> list[Span]:
    """`spans`, with another along one axis."""
    return [*spans[:axis], span, *spans[axis + 1 :]]


def _parts_under(join: Value, spans: Sequence[Span]) -> list[tuple[Value, list[Span]]] | None:
    """The operands of a join that a slice reads, and what it reads of each. None if that is not provable."""
    axis, span, offset = join.dimension, spans[join.dimension], 0
    parts: list[tuple[Value, list[Span]]] = []
    for operand in join.inputs:
        start, limit, size = span.start - offset, span.limit - offset, operand.shape[axis]
        offset += size
        if known_at_most(0, start) and known_at_most(limit, size):
            return [(operand, _along(spans, axis, span._replace(start=start)))]
        if known_at_most(limit, 0):
            break
        if known_at_most(size, start):
            continue
        first, last = 0 if parts else start, limit if known_at_most(limit, size) else size
        if span.stride != 1 or not known_at_most(first, last):
            return None  # also if the operand before was taken to its end without proof
        parts.append((operand, _along(spans, axis, Span(first, last - first))))
    return parts


@rule(
    lax.slice_p,
    family="joins",
    numerics="exact",
    gain="none",
    fires=(lambda x, y: jnp.concatenate([x, y])[3:5], "f32[3]", "f32[4]"),
    skips=(lambda x, y: jnp.concatenate([x, y])[2:5], "f32[3]", "f32[4]"),
)
def cancel_slice_of_join(x: Value) -> Any:
    """A slice of a join needs only the operands that it reaches."""
    (join,) = x.inputs
    if join.primitive is lax.concatenate_p and is_plain_slice(x):
        parts = _parts_under(join, spans_of(x))
        if parts and (len(parts) == 1 or (len(parts) < len(join.inputs) and join.uses == 1)):
            return _joined([sliced(*part) for part in parts], join.dimension)


def _split_spans(split: Any) -> list[list[Span]]:
    whole = [Span(0, size) for size in split.inputs[0].shape]
    starts = itertools.accumulate(split.sizes[:-1], initial=0)
    return [_along(whole, split.axis, span) for span in map(Span, starts, split.sizes)]


@rule(
    lax.split_p,
    family="joins",
    numerics="exact",
    gain="none",
    fires=(lambda x, y: jnp.split(jnp.concatenate([x, y]), [3]), "f32[3]", "f32[4]"),
    skips=(lambda x, y: jnp.split(jnp.concatenate([x, y]), [2]), "f32[3]", "f32[4]"),
)
def cancel_split_of_join(split: Operation) -> Any:
    """A split where the operands were joined gives them back."""
    (join,) = split.inputs
    if join.primitive is not lax.concatenate_p or join.dimension != split.axis:
        return None
    pieces = [_parts_under(join, spans) or [] for spans in _split_spans(split)]
    is_whole = lambda operand, spans: known_equal(spans[split.axis].length, operand.shape[split.axis])
    if all(len(parts) == 1 or (parts and all(is_whole(*part) for part in parts)) for parts in pieces):
        return [_joined([sliced(*part) for part in parts], split.axis) for parts in pieces]


@rule(
    lax.split_p,
    family="joins",
    numerics="exact",
    gain="none",
    fires=(lambda x: jnp.split(x, 2)[1], "f32[4]"),
    skips=(lambda x: jnp.split(x, 2), "f32[4]"),
)
def slice_for_split(split: Operation) -> Any:
    """A split of which one piece is used is a slice. `jacfwd` and `hessian` split even into a single piece."""
    if sum(split.used) == 1:
        pieces = zip(_split_spans(split), split.used, strict=True)
        return [sliced(split.inputs[0], spans) if is_used else None for spans, is_used in pieces]


def _as_slice(x: Value) -> tuple[Value, list[Span]] | None:
    if x.producer.primitive is lax.split_p:
        return x.producer.inputs[0], _split_spans(x.producer)[x.params["index"]]
    return (x.inputs[0], spans_of(x)) if is_plain_slice(x) else None


@rule(
    lax.concatenate_p,
    family="joins",
    numerics="exact",
    gain="none",
    fires=(lambda x: jnp.concatenate(jnp.split(x, [2])), "f32[5]"),
    skips=(lambda x: jnp.concatenate([x[2:], x[:2]]), "f32[5]"),
)
def cancel_join_of_slices(join: Value) -> Any:
    """Neighbouring parts of one array, joined in order, are one slice of it."""
    axis, pieces = join.dimension, map(_as_slice, join.inputs)
    if (first := next(pieces)) is None or first[1][axis].stride != 1:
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


@rule(
    lax.slice_p,
    family="joins",
    numerics="exact",
    gain="none",
    fires=(lambda x, y: jnp.stack([x, y])[1], "f32[3]", "f32[3]"),
    skips=(lambda x, y: jnp.stack([x, y])[:, 1], "f32[3]", "f32[3]"),
)
def cancel_slice_of_stack(x: Value) -> Any:
    """One layer of a stack is the operand that was put there."""
    (stack,) = x.inputs
    if stack.primitive.name == "stack" and is_plain_slice(x):
        spans = spans_of(x)
        layer = spans.pop(stack.axis)
        if layer.length == 1 and isinstance(layer.start, int):
            return lax.expand_dims(sliced(stack.inputs[layer.start], spans), [stack.axis])


@rule(
    named("stack unstack"),
    family="joins",
    numerics="exact",
    gain="none",
    fires=(lambda x: jnp.stack(jnp.unstack(x)), "f32[2, 2]"),
    skips=(lambda x: jnp.stack(jnp.unstack(x), 1), "f32[2, 2]"),
)
def cancel_stack_and_unstack(x: Any) -> Any:
    """Along one axis, each undoes the other."""
    inner = x.inputs[0].producer
    if {x.primitive.name, inner.primitive.name} != {"stack", "unstack"} or inner.axis != x.axis:
        return None
    if x.primitive.name == "unstack":
        return inner.inputs
    if [layer.node for layer in inner.results] == list(x.node.inputs):
        return inner.inputs[0]
