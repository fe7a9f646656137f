import jax.numpy as jnp
from guards import Case, near_misses
from jax import lax


def _copies(x, *leading):
    return lax.broadcast(x, leading)


def _permuted(x):
    return lax.broadcast_in_dim(x, (2, 3, 3), (2, 1))


test_merge_broadcasts = near_misses(
    "merge_broadcasts",
    it_permutes_axes=Case(lambda x: _permuted(_copies(x, 3)), "f32[3]"),
    the_inner_one_permutes_axes=Case(lambda x: _copies(_permuted(x), 4), "f32[3, 3]"),
    the_size_may_be_more_than_one=Case(lambda x, y: jnp.broadcast_to(x, y.shape), "f32[1]", "f32[n]"),
)

test_compute_before_broadcast = near_misses(
    "compute_before_broadcast",
    there_are_no_copies=Case(lambda x: jnp.exp(x[None]), "f32[3]"),
)

test_work_once_on_copies = near_misses(
    "work_once_on_copies",
    there_are_no_copies=Case(lambda x: x[None].max(1), "f32[3]"),
    there_may_be_no_copy=Case(lambda x, y: lax.reduce_or(_copies(x, y.shape[0] - 1), (0,)), "bool[3]", "f32[n]"),
    copies_cancel_in_pairs=Case(lambda x: lax.reduce_xor(_copies(x, 4), (0,)), "i32[3]"),
)

test_multiply_for_sum_of_copies = near_misses(
    "multiply_for_sum_of_copies",
    an_empty_sum_of_nans_is_zero=Case(lambda x, y: _copies(x, y.shape[0] - 1).sum(0), "f32[3]", "f32[n]"),
    a_complex_product_mixes_infinities=Case(lambda x: _copies(x, 5).sum(0), "c64[3]"),
    the_count_does_not_fit_a_narrow_float=Case(lambda x: lax.reduce_sum(_copies(x, 70_000), (0,)), "f16[3]"),
)

test_transpose_of_broadcast = near_misses(
    "move_before_broadcast",
    the_broadcast_permutes_axes=Case(lambda x: _permuted(x).T, "f32[3, 3]"),
)

test_reshape_of_broadcast = near_misses(
    "move_before_broadcast",
    there_are_no_copies=Case(lambda x: x.reshape(3, 1), "f32[3]"),
    it_transposes_too=Case(lambda x: lax.reshape(_copies(x, 4), (2, 2, 4), (1, 0)), "f32[4]"),
    the_reshape_may_fail=Case(
        lambda x, y, z: lax.reshape(lax.broadcast_in_dim(x, (4, y.shape[0]), (0,)), (4, z.shape[0])),
        "f32[4]",
        "f32[n]",
        "f32[m]",
    ),
    places_in_an_empty_array_say_nothing=Case(lambda x: lax.reshape(_copies(x, 0), (0, 3, 3, 2)), "f32[3, 3]"),
)
