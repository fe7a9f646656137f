import jax.numpy as jnp

from guards import Case, near_misses


def _two_products(x, a, b):
    return x @ a + x @ b


test_factor_matrix_product = near_misses(
    "factor_matrix_product",
    a_narrow_sum_may_overflow=Case(_two_products, "f16[128, 64]", "f16[64, 64]", "f16[64, 64]"),
    nothing_is_shared=Case(lambda x, y, a, b: x @ a + y @ b, *["f32[128, 64]"] * 2, *["f32[64, 64]"] * 2),
    the_products_contract_other_axes=Case(
        lambda x, a, b: x @ a + jnp.einsum("ij,kj->ik", x, b), "f32[128, 64]", "f32[64, 64]", "f32[64, 64]"
    ),
)
