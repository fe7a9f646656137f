from guards import Case, near_misses
from jax import lax

test_drop_neutral_operand = near_misses(
    "drop_neutral_operand",
    it_negates=Case(lambda i: 0 - i, "i32[3]"),
    the_other_operand_is_larger=Case(lambda i: lax.add(i, lax.full((3,), 0, i.dtype)), "i32[1]", disable="broadcasts"),
)
