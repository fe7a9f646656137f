import jax.numpy as jnp
from guards import Case, near_misses
from jax import lax

M, I = "f32[128, 128]", "i32[8]"  # noqa: E741
EYE = lambda: jnp.eye(128, dtype=bool)


def _picked(x, indices):
    return lax.gather(x, indices, lax.GatherDimensionNumbers((), (0, 1), (0, 1)), (1, 1))


test_compute_used_entries = near_misses(
    "compute_used_entries",
    whole_rows_are_picked=Case(lambda a, i: jnp.exp(a)[i], M, I, spares="jaxshape.rules.demand.entries.Entries"),
    a_size_is_unknown=Case(lambda a, i: jnp.exp(a)[i, i], "f32[n, n]", I),
    the_indices_could_wrap_around=Case(lambda a, i: _picked(jnp.exp(a), i), "f32[300, 300]", "i8[8, 2]"),
    a_factor_is_the_same_for_all=Case(lambda a, s: jnp.diag(jnp.exp(a * s)), M, "f32[]", has={"gather": 1}, fires=1),
)

test_pick_diagonal_for_trace = near_misses(
    "pick_diagonal_for_trace",
    nothing_is_masked=Case(lambda a: lax.clamp(jnp.eye(128), jnp.zeros_like(a), jnp.exp(a)).sum(), M),
    nothing_is_computed=Case(jnp.trace, M),
    the_rest_is_not_zero=Case(lambda a: jnp.where(EYE(), jnp.exp(a), 1).sum(), M),
    the_mask_is_no_identity=Case(lambda a: jnp.tril(jnp.exp(a)).sum(), M),
    both_axes_are_kept=Case(lambda a: jnp.where(EYE(), jnp.exp(a), 0).sum(0), "f32[4, 128, 128]"),
    the_matrices_are_small=Case(lambda a: jnp.trace(a * a, axis1=1, axis2=2), "f32[999, 8, 8]"),
    all_entries_are_needed_anyway=Case(lambda a: (e := jnp.exp(a), jnp.trace(e)), M),
)

test_are_joinable = near_misses(
    "compute_used_entries",
    a_computed_table_is_not_flattened_first=Case(
        lambda u, i, j, w: (jnp.zeros((512, 512)).at[i, j].add(w) * jnp.tanh(u @ u.T)) @ u,
        "f32[512, 16]",
        "i32[300]",
        "i32[300]",
        "f32[300]",
        fires=1,
    ),
)
