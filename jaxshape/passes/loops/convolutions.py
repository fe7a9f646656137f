"""XLA's CPU backend arranges convolutions for its library only outside loops and branches."""

from typing import Any

import jax
import numpy as np
from jax import lax

from jaxshape.rewrite.rule import rule
from jaxshape.rewrite.values import Value

_MIN_PRODUCTS = 2**14  # below this, the plain loops are done before the library has started


def _layers(layout: tuple[str, str, str]) -> Any:
    layer = lambda x, w: (lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=layout) / 8, None)
    return jax.jit(lambda x, ws: lax.scan(layer, x, ws)[0])


@rule(
    lax.conv_general_dilated_p,
    stage="last",
    platforms=["cpu"],
    fires=(_layers(("NCHW", "HWIO", "NCHW")), "f32[2, 16, 16, 16]", "f32[20, 3, 3, 16, 16]"),
    skips=(_layers(("NHWC", "HWIO", "NHWC")), "f32[2, 16, 16, 16]", "f32[20, 3, 3, 16, 16]"),
)
def put_channels_last(conv: Value) -> Any:
    """In a loop or a branch, a convolution in any layout but NHWC and HWIO would run as plain nested loops."""
    if not any(node.primitive in (lax.scan_p, lax.while_p, lax.cond_p) for node in conv.context.enclosing):
        return None
    (image, kernel), numbers, rank = conv.inputs, conv.dimension_numbers, conv.ndim
    channels_last = (0, rank - 1, *range(1, rank - 1))
    wanted = lax.ConvDimensionNumbers(channels_last, (rank - 1, rank - 2, *range(rank - 2)), channels_last)
    count = conv.context.model.count
    products = count(conv.shape) * count(kernel.shape) / max(count([kernel.shape[numbers.rhs_spec[0]]]), 1)
    is_in_library = conv.dtype in (np.float16, np.float32) and 3 <= rank <= 5 and conv.batch_group_count == 1
    if numbers == wanted or not is_in_library or products < _MIN_PRODUCTS:
        return None
    arranged = lambda x, have, want: lax.transpose(x, [have[want.index(axis)] for axis in range(rank)])
    operands = arranged(image, numbers.lhs_spec, wanted.lhs_spec), arranged(kernel, numbers.rhs_spec, wanted.rhs_spec)
    result = lax.conv_general_dilated_p.bind(*operands, **{**conv.params, "dimension_numbers": wanted})
    return arranged(result, wanted.out_spec, numbers.out_spec)
