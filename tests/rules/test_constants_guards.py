import jax
import jax.numpy as jnp
from guards import Case, near_misses
from jax import lax

test_fold_constants = near_misses(
    "fold_constants",
    a_converted_number_is_a_literal=Case(lambda x: jnp.where(x > 0, x, 0), "f32[3]"),
    backends_differ_on_the_bits_of_a_nan=Case(lambda: jnp.zeros(2) / jnp.zeros(2)),
    backends_may_flush_subnormal_numbers=Case(lambda: jnp.full(2, 1e-30) * jnp.full(2, 1e-10)),
)

test_fold_empty_arrays = near_misses(
    "fold_empty_arrays",
    keys_have_no_zero=Case(lambda keys: keys.T, "key[0, 2]"),
    the_reshape_may_fail=Case(lambda x, y: lax.reshape(x, y.shape), "f32[n - 1]", "f32[0]"),
    the_array_may_have_elements=Case(lambda x: lax.slice(x, (1,), x.shape).sum(), "f32[n]"),
    all_of_nothing_is_not_zero=Case(lambda x: x.all(0), "bool[0, 2]"),
    only_the_first_operand_is_empty=Case(lambda *xs: lax.concatenate(xs, 0), "f32[0]", "f32[2]"),
    an_array_of_zeros_is_folded_already=Case(lambda: jnp.zeros((0, 2))),
    the_tangent_of_an_integer_has_no_zero=Case(lambda x: x.T, jax.ShapeDtypeStruct((0, 2), jax.dtypes.float0)),
)
