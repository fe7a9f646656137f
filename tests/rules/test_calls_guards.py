import jax.numpy as jnp
from guards import Case, near_misses
from jax import lax


def _by_platform(x):
    return lax.platform_dependent(x, tpu=jnp.sin, default=jnp.cos)


test_choose_platform_branch = near_misses(
    "choose_platform_branch",
    there_are_several_platforms=Case(_by_platform, "f32[3]", platforms=["cpu", "tpu"]),
    the_first_branch_is_for_another_platform=Case(_by_platform, "f32[3]", has={"sin": 0, "cos": 1}),
)
