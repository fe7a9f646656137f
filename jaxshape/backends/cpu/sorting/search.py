"""`jnp.searchsorted`, and with it `digitize`, `interp` and `histogram`."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxshape.analysis.constants import uniform_value
from jaxshape.analysis.searches import bisection_side
from jaxshape.backends.cpu.lowering import Limits, cpu_lowering
from jaxshape.backends.kernels import search
from jaxshape.backends.kernels.keys import has_keys
from jaxshape.rewrite.values import Operation

_MAX_EVEN_LENGTH = 2**16  # float32 tells positions in such a table apart, with bits to spare


@cpu_lowering(
    lax.scan_p,
    family="sorting",
    numerics="exact",
    fires=(lambda table, x: jnp.searchsorted(jnp.sort(table), x), "f32[8]", "f32[4096]"),
    skips=(lambda table, x: jnp.searchsorted(jnp.sort(table), x), "f32[8]", "f32[16]"),
)
def search_without_bisection(loop: Operation, limits: Limits) -> Any:
    """Many queries in a short table count the entries below them, and in an even table compute their place."""
    side = bisection_side(loop.node)
    if side is None or len(loop.inputs) != 4:
        return None
    table, queries, low, high = loop.inputs
    is_whole = table.ndim == 1 and (uniform_value(low), uniform_value(high)) == (0, len(table))
    is_usual = queries.shape == high.shape and high.dtype == np.uint32 and table.dtype == queries.dtype
    if not (is_whole and is_usual and has_keys(table.dtype)):
        return None
    if len(table) <= limits["counted_table_length"] and queries.size >= limits["counted_min_queries"]:
        return [None, search.by_counting(table, queries, right=side == "right")]
    if queries.size >= max(limits["interpolated_min_queries"], 4 * len(table)) and len(table) <= _MAX_EVEN_LENGTH:
        return [None, search.by_interpolation(table, queries, right=side == "right")]
