from guards import Case, near_misses
from jax import lax

test_merge_reshapes = near_misses(
    "merge_reshapes",
    it_transposes=Case(lambda x: lax.reshape(x, (3, 3), (1, 0)), "f32[3, 3]"),
    the_second_transposes=Case(lambda x: lax.reshape(x.reshape(3, 4), (12,), (1, 0)), "f32[12]"),
    the_second_copies=Case(lambda x: lax.broadcast(x.reshape(3, 4), (2,)), "f32[12]"),
    the_first_may_fail=Case(lambda x: lax.reshape(lax.reshape(x, (2, 3)), (6,)), "f32[n]"),
)

test_drop_sum_of_one = near_misses(
    "drop_sum_of_one",
    there_may_be_more_terms=Case(lambda x: x.sum(1), "f32[3, n]"),
)
