import jax.numpy as jnp
import numpy as np
from guards import Case, near_misses
from jax import lax

V = "f32[9]"


def _odd_places(x, limit):
    """None if the limit is 1."""
    return lax.slice(x, (1,), (limit,), (2,))


def _gather(x, indices, mode):
    numbers = lax.GatherDimensionNumbers((np.ndim(indices) - 1,), (), (0,))
    return lax.gather(x, np.int32(indices), numbers, (3,), mode=mode)


def _pad(x, *configs, fill=0.0):
    for config in configs:
        x = lax.pad(x, fill, [config])
    return x


test_merge_slices = near_misses(
    "merge_slices",
    a_strided_slice_may_be_empty=Case(lambda x: _odd_places(lax.slice(x, (1,), x.shape), x.shape[0] - 1), "f32[n + 1]"),
)

test_known_dynamic_slice = near_misses(
    "slice_at_known_place",
    the_window_may_have_to_move=Case(lambda x: lax.dynamic_slice(x, (np.uint32(4),), (1,)), "f32[n]"),
)

test_known_single_gather = near_misses(
    "slice_at_known_place",
    there_are_two_windows=Case(lambda x: _gather(x, [[1], [4]], "clip"), V),
    a_window_past_the_end_is_filled=Case(lambda x: _gather(x, [7], "fill"), V),
    a_window_before_the_start_is_filled=Case(lambda x: _gather(x, [-1], "fill"), V),
)

test_slice_of_pad = near_misses(
    "merge_slices",
    it_takes_some_of_the_last_border=Case(lambda x: jnp.pad(x, 2)[3:12], V),
    it_takes_the_gaps=Case(lambda x: _pad(x, (0, 0, 1))[1:4], V),
    a_strided_slice_may_be_empty=Case(lambda x: _odd_places(_pad(x, (0, 2, 0)), x.shape[0]), "f32[n]"),
)
