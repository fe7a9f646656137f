"""Slices and pads compose and cancel."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxshape.analysis.folding import known_value
from jaxshape.analysis.parts import nearest_start
from jaxshape.analysis.sizes import Size, known_at_most, known_equal, known_nonempty, same_shape
from jaxshape.rewrite.rule import rule
from jaxshape.rewrite.values import Value


class Span(NamedTuple):
    """The positions that a slice takes along one axis."""

    start: Size
    length: Size
    stride: Size = 1

    @property
    def limit(self) -> Size:
        """One past the last position, if there is any."""
        return self.start + (self.length - 1) * self.stride + 1


def spans_of(x: Value) -> list[Span]:
    return list(map(Span, x.start_indices, x.shape, x.strides or (1,) * x.ndim))


def sliced(x: Any, spans: Sequence[Span]) -> Any:
    """Without a stride, a span may be empty."""
    if same_shape(x.shape, [span.length for span in spans]):
        return x
    strides = [span.stride for span in spans]
    limits = [span.limit for span in spans]
    return lax.slice(x, [span.start for span in spans], limits, strides if set(strides) != {1} else None)


def is_plain_slice(x: Value) -> bool:
    """Whether `x` is a slice that `sliced` can write: its strided axes are not empty."""
    return x.primitive is lax.slice_p and known_nonempty([s.length for s in spans_of(x) if s.stride != 1])


@rule(
    lax.slice_p,
    family="slices",
    numerics="exact",
    gain="none",
    fires=(lambda x: x[1:8][::2], "f32[9]"),
    skips=(lambda x: x[1:], "f32[9]"),
)
def merge_slices(x: Value) -> Any:
    """A slice of a slice is one, and a slice of everything is none."""
    (operand,) = x.inputs
    if same_shape(operand.shape, x.shape):
        return operand
    if operand.primitive is lax.slice_p:
        spans = [
            Span(first.start + second.start * first.stride, second.length, first.stride * second.stride)
            for first, second in zip(spans_of(operand), spans_of(x), strict=True)
        ]
        if known_nonempty([span.length for span in spans if span.stride != 1]):
            return sliced(operand.inputs[0], spans)


def _window_at(x: Value, corner: Sequence[Any], sizes: Sequence[Size]) -> Any:
    """The window at a known corner, which moves as little as puts it inside. None if that depends on a size."""
    spans = []
    for start, size, room in zip(corner, sizes, x.shape, strict=True):
        start = max(int(start), 0)
        if not known_at_most(start, room - size) and not known_at_most(room - size, start):
            return None
        spans.append(Span(start if known_at_most(start, room - size) else room - size, size))
    return sliced(x, spans)


@rule(
    lax.dynamic_slice_p,
    family="slices",
    numerics="exact",
    gain="none",
    fires=(lambda x: lax.dynamic_slice(x, (7,), (3,)), "f32[9]"),
    skips=(lambda x, i: lax.dynamic_slice(x, (i,), (3,)), "f32[9]", "i32[]"),
)
def fix_dynamic_slice(x: Value) -> Any:
    """A dynamic slice at a constant place is a static one."""
    operand, *starts = x.inputs
    corner = [known_value(start) for start in starts]
    if all(start is not None for start in corner):
        return _window_at(operand, corner, x.shape)


def _two_at(x: Any, start: Any) -> Any:
    return lax.dynamic_slice(x, (start,), (2,))


@rule(
    lax.dynamic_slice_p,
    family="slices",
    numerics="exact",
    gain="none",
    fires=(lambda x, i: _two_at(lax.dynamic_slice(x, (i,), (5,)), i), "f32[9]", "i32[]"),
    skips=(_two_at, "f32[9]", "i32[]"),
)
def merge_dynamic_slices(x: Value) -> Any:
    """A dynamic slice of another is one. Other rules make such pairs, and XLA merges them without clamping each."""
    window, *offsets = x.inputs
    if window.primitive is lax.dynamic_slice_p:
        whole, *starts = window.inputs
        axes = zip(starts, offsets, whole.shape, window.shape, x.shape, strict=True)
        corner = [nearest_start(a, large - mid) + nearest_start(b, mid - small) for a, b, large, mid, small in axes]
        return lax.dynamic_slice(whole, corner, x.shape, allow_negative_indices=False)


def _gather_window(x: Any, start: Any) -> Any:
    numbers = lax.GatherDimensionNumbers((0,), (), (0,))
    return lax.gather(x, jnp.full(1, start), numbers, (3,), mode="clip")


@rule(
    lax.gather_p,
    family="slices",
    numerics="exact",
    gain="none",
    fires=(lambda x: _gather_window(x, 2), "f32[9]"),
    skips=(_gather_window, "f32[9]", "i32[]"),
)
def fix_single_gather(x: Value) -> Any:
    """A gather of one window at a constant place is a slice. JAX writes slices so when a size is symbolic."""
    (operand, indices), numbers = x.inputs, x.dimension_numbers
    if indices.ndim != 1 or (index := known_value(indices)) is None:
        return None
    by_axis = dict(zip(numbers.start_index_map, index.tolist(), strict=True))
    corner = [by_axis.get(axis, 0) for axis in range(operand.ndim)]
    bounds = zip(corner, x.slice_sizes, operand.shape, strict=True)
    is_inside = all(start >= 0 and known_at_most(start + size, room) for start, size, room in bounds)
    if is_inside or x.mode == lax.GatherScatterMode.CLIP:
        window = _window_at(operand, corner, x.slice_sizes)
        return None if window is None else lax.squeeze(window, numbers.collapsed_slice_dims)


@rule(
    lax.slice_p,
    family="slices",
    numerics="exact",
    gain="none",
    fires=(lambda x: jnp.pad(x, 2)[3:6], "f32[5]"),
    skips=(lambda x: jnp.pad(x, 2)[1:6], "f32[5]"),
)
def cancel_slice_of_pad(x: Value) -> Any:
    """A slice that takes none of the padding reads the array under it."""
    (padded,) = x.inputs
    if padded.primitive is not lax.pad_p or not is_plain_slice(x):
        return None
    source, spans = padded.inputs[0], []
    for span, (low, _, interior), size in zip(spans_of(x), padded.padding_config, source.shape, strict=True):
        spans.append(span._replace(start=span.start - low))
        if interior != 0 or not (known_at_most(low, span.start) and known_at_most(spans[-1].limit, size)):
            return None
    return sliced(source, spans)


@rule(
    lax.pad_p,
    family="slices",
    numerics="exact",
    gain="none",
    fires=(lambda x: lax.pad(x, 0.0, [(-1, 0, 0)]), "f32[5]"),
    skips=(lambda x: lax.pad(x, 0.0, [(-1, 1, 0)]), "f32[5]"),
)
def crop_for_pad(x: Value) -> Any:
    """A pad that adds nothing is a slice, or nothing at all."""
    if all(known_at_most(width, 0) for widths in x.padding_config for width in widths):
        return sliced(x.inputs[0], [Span(-low, n) for (low, _, _), n in zip(x.padding_config, x.shape, strict=True)])


@rule(
    lax.pad_p,
    family="slices",
    numerics="exact",
    gain="none",
    fires=(lambda x: jnp.pad(jnp.pad(x, 1), (0, 2)), "f32[5]"),
    skips=(lambda x: jnp.pad(jnp.pad(x, 1), 2, constant_values=-0.0), "f32[5]"),
)
def merge_pads(outer: Value) -> Any:
    """Borders of one value add up. What the first pad cropped cannot come back, so it must crop nothing."""
    inner, fill = outer.inputs
    if inner.primitive is not lax.pad_p or not _is_same_scalar(fill, inner.inputs[1]):
        return None
    pairs = list(zip(inner.padding_config, outer.padding_config, strict=True))
    if all(known_at_most(0, a[0]) and known_at_most(0, a[1]) and known_equal(b[2], 0) for a, b in pairs):
        return lax.pad(inner.inputs[0], fill, [(a[0] + b[0], a[1] + b[1], a[2]) for a, b in pairs])


def _is_same_scalar(a: Value, b: Value) -> bool:
    first, second = known_value(a), known_value(b)
    return a is b or (first is not None and second is not None and first.tobytes() == second.tobytes())
