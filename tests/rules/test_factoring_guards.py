import jax.numpy as jnp
from guards import Case, near_misses

X, W = "f32[128, 64]", "f32[64, 64]"


def _two_products(x, a, b, dtype=None):
    return jnp.matmul(x, a, preferred_element_type=dtype) + jnp.matmul(x, b, preferred_element_type=dtype)


test_factor_matrix_product = near_misses(
    "factor_matrix_product",
    these_are_no_matrix_products=Case(lambda x, a, b: x * a + x * b, W, W, W),
    the_products_contract_other_axes=Case(lambda x, a, b: x @ a + jnp.einsum("ij,kj->ik", x, b), X, W, W),
    a_narrow_sum_may_overflow=Case(_two_products, "f16[128, 64]", "f16[64, 64]", "f16[64, 64]"),
    the_operands_are_narrower_than_the_sum=Case(
        lambda *xs: _two_products(*xs, "int32"), "i8[128, 64]", "i8[64, 64]", "i8[64, 64]"
    ),
    nothing_is_shared=Case(lambda x, y, a, b: x @ a + y @ b, X, X, W, W),
    one_product_is_a_scalar=Case(_two_products, "f32[64]", "f32[64]", W, idle=True),
)
