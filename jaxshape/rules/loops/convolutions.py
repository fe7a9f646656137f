"""Keeps convolutions fast inside loops and branches, on CPU.

There, XLA calls its fast library only for the layout NHWC with HWIO, and uses a slow generic convolution for any other.
The gradient of a kernel always has another layout.
"""

from typing import Any

import jax
import numpy as np
from jax import lax

from jaxshape.backends.cost import CostModel
from jaxshape.ir.graph import Node
from jaxshape.ir.index_table import convolution_axes
from jaxshape.rewrite.rule import rule
from jaxshape.rewrite.values import Value
from jaxshape.rules.loops.carries import unrolled
from jaxshape.rules.loops.loop import LOOPS, Loop, on_loop

MIN_PRODUCTS = 2**19  # below this, the plain loops are done before the library is up to speed
MAX_UNROLLED_STEPS = 6
MAX_UNROLLED_OPERATIONS = 400


def _library_layout(rank: int) -> lax.ConvDimensionNumbers:
    channels_last = (0, rank - 1, *range(1, rank - 1))
    return lax.ConvDimensionNumbers(channels_last, (rank - 1, rank - 2, *range(rank - 2)), channels_last)


def _suits_library(conv: Node, model: CostModel) -> bool:
    kernel = conv.inputs[1].shape
    features = max(model.count([kernel[convolution_axes(conv)[1].batch]]), 1)
    is_supported = conv.dtype in (np.float16, np.float32) and 3 <= conv.ndim <= 5 and conv.batch_group_count == 1
    return is_supported and model.count(conv.shape) * model.count(kernel) / features >= MIN_PRODUCTS


def _has_slow_layout(conv: Node) -> bool:
    return conv.dimension_numbers != _library_layout(conv.ndim)


def _layers(image: str) -> Any:
    convolve = lambda x, w: lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=(image, "HWIO", image))
    return jax.jit(lambda x, ws: lax.scan(lambda x, w: (convolve(x, w) / 12, None), x, ws)[0])


@rule(
    lax.scan_p,
    family="loops",
    platforms=["cpu"],
    fires=(_layers("NCHW"), "f32[1, 16, 16, 16]", "f32[2, 3, 3, 16, 16]"),
    skips=(_layers("NHWC"), "f32[1, 16, 16, 16]", "f32[2, 3, 3, 16, 16]"),
)
@on_loop
def unroll_convolutions(loop: Loop) -> Any:
    """A short scan of convolutions in a slow layout is unrolled, so that XLA can choose their layouts together.

    A short scan that stacks the results of convolutions is unrolled too, which saves a copy at each step.
    """
    convolutions = [node for node in loop.nodes if node.primitive is lax.conv_general_dilated_p]
    gains = any(map(_has_slow_layout, convolutions)) or not loop.descendants(convolutions).isdisjoint(loop.used_ys)
    if not gains or not loop.is_counted or loop.context.options.memory_limit:
        return None
    is_short = loop.length <= MAX_UNROLLED_STEPS and loop.length * len(loop.nodes) <= MAX_UNROLLED_OPERATIONS
    if is_short and all(_suits_library(conv, loop.context.model) for conv in convolutions):
        return unrolled(loop)


@rule(
    lax.conv_general_dilated_p,
    family="loops",
    platforms=["cpu"],
    fires=(_layers("NCHW"), "f32[1, 16, 16, 16]", "f32[8, 3, 3, 16, 16]"),
    skips=(_layers("NHWC"), "f32[1, 16, 16, 16]", "f32[8, 3, 3, 16, 16]"),
)
def put_channels_last(conv: Value) -> Any:
    """A convolution that stays in a loop or a branch is transposed to the library's layout."""
    is_enclosed = any(node.primitive in (*LOOPS, lax.cond_p) for node in conv.context.enclosing)
    if not is_enclosed or not _suits_library(conv.node, conv.context.model):
        return None
    (image, kernel), given, wanted = conv.inputs, conv.dimension_numbers, _library_layout(conv.ndim)
    arranged = lambda x, have, want: lax.transpose(x, [have[want.index(axis)] for axis in range(conv.ndim)])
    operands = arranged(image, given.lhs_spec, wanted.lhs_spec), arranged(kernel, given.rhs_spec, wanted.rhs_spec)
    result = lax.conv_general_dilated_p.bind(*operands, **{**conv.params, "dimension_numbers": wanted})
    return arranged(result, wanted.out_spec, given.out_spec)
