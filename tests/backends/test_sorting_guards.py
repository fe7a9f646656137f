import jax
import jax.numpy as jnp
from guards import Case, near_misses
from jax import lax

LONG, ROWS = "f32[1024]", "f32[256, 4]"


def _by_keys(*operands, **keywords):
    return lax.sort(operands, **keywords)


def _first_of_others(*operands, **keywords):
    return _by_keys(*operands, **keywords)[-1][..., :1]


class Edited(Case):
    """With a change to its equations of one primitive, for what another version of JAX may trace."""

    def __init__(self, name, edit, *arguments):
        super().__init__(*arguments)
        self.name, self.edit = name, edit

    def traced(self, arguments):
        closed = super().traced(arguments)
        eqns = [self.edit(eqn) if eqn.primitive.name == self.name else eqn for eqn in closed.eqns]
        return closed.replace(jaxpr=closed.jaxpr.replace(eqns=eqns))


test_select_used_ranks = near_misses(
    "select_used_ranks",
    the_size_is_unknown=Case(lambda x: lax.slice(lax.sort(x), (0,), (1,)), "f32[n]"),
    nothing_is_sorted=Case(jnp.sin, LONG, spares="jaxshape.backends.cpu.sorting.ranks.Editor"),
    the_sorted_array_is_the_indices=Case(
        lambda x, i: x.at[lax.sort(i)].get(wrap_negative_indices=False), LONG, "u32[1024]"
    ),
    complex_numbers_have_no_keys=Case(lambda x: lax.sort(x)[:1], "c64[1024]"),
    only_xla_knows_the_order_of_ties=Case(lambda x, y: _first_of_others(x, y, is_stable=False), LONG, LONG),
    it_is_small=Case(lambda x: jnp.sort(x)[0], "f32[16]"),
    every_rank_is_read=Case(jnp.sort, ROWS),
    the_rank_is_unknown=Case(lambda x, i: jnp.sort(x)[i], LONG, "i32[]"),
    too_many_runs_are_read=Case(lambda x: jnp.sort(x)[::200], LONG, declines="costs more"),
    a_second_key_breaks_ties=Case(lambda x, y: _first_of_others(x, y, num_keys=2), LONG, LONG),
    there_are_few_rows=Case(lambda x: jnp.sort(x)[:, 15], "f32[16, 32]"),
    a_network_moves_no_other_operand=Case(lambda x: jnp.argsort(x)[:, 15], "f32[64, 32]"),
    a_network_for_many_ranks_is_large=Case(lambda x: jnp.sort(x)[:, 12:20], "f32[64, 32]"),
    a_network_for_long_rows_is_large=Case(lambda x: jnp.sort(x)[:, 32], "f32[64, 64]"),
    an_extreme_gives_no_index=Case(lambda x: jnp.argsort(x)[0], LONG, fires=1),
    wide_keys_do_not_fit_top_k=Case(lambda x: jnp.sort(x)[:4], "f64[1024]", x64=True),
    bisection_gives_no_index=Case(lambda x: jnp.argsort(x)[512], LONG),
    bisection_finds_two_ranks_at_most=Case(lambda x: jnp.sort(x)[500:520], LONG),
    bisection_was_measured_for_32_bits=Case(lambda x: jnp.sort(x)[512], "i16[1024]"),
)


def _search(table, queries, **options):
    return Case(jnp.searchsorted, table, queries, **options)


def _another_loop(table, x):
    step = lambda bounds, _: ((bounds[1], bounds[0] + (table.sum() > x)), None)
    bounds = jnp.zeros(x.shape, "uint32"), jnp.full(x.shape, len(table), "uint32")
    return lax.scan(step, bounds, length=4)[0][1]


test_search_without_bisection = near_misses(
    "search_without_bisection",
    it_is_another_loop=Case(_another_loop, "f32[8]", "f32[4096]"),
    a_gradient_has_hoisted_parts_of_the_loop=Case(
        jax.grad(lambda x, table: jnp.interp(x, table, table).sum()), "f32[64]", "f32[8]"
    ),
    the_tables_are_a_batch=Case(jax.vmap(jnp.searchsorted), "f32[4, 8]", "f32[4, 4096]"),
    complex_numbers_have_no_keys=_search("c64[8]", "c64[4096]"),
    the_table_is_too_long_to_count=_search("f32[64]", "f32[4096]"),
    the_queries_are_too_few_to_check_the_table=_search("f32[4096]", "f32[8192]"),
    float32_cannot_tell_the_places_apart=_search("f32[131072]", "f32[1048576]"),
)


def _top(k, x, **options):
    return Case(lambda x: lax.top_k(x, k), x, **options)


test_top_k_by_keys = near_misses(
    "top_k_by_keys",
    only_xla_knows_the_order_of_ties=Edited(
        "top_k",
        lambda eqn: eqn.replace(params={**eqn.params, "is_stable": False}),
        lambda x: lax.top_k(x, 4),
        "i32[1024]",
    ),
    a_float_of_8_bits_has_no_keys=_top(4, jax.ShapeDtypeStruct((1024,), jnp.float8_e4m3fn)),
    wide_keys_do_not_fit=_top(4, "i64[1024]", x64=True),
    it_is_small=_top(4, "i32[64]"),
    rows_of_one_are_sorted=_top(1, "f32[1024, 1]"),
    the_rows_are_too_long_to_rank=_top(2, "f32[64, 64]"),
    the_rows_are_too_few_to_rank=_top(2, "i32[50, 12]"),
    ranking_them_takes_long_to_compile=_top(2, "f32[4096, 12]"),
)

test_keep_top_k_partial = near_misses(
    "keep_top_k_partial",
    it_is_small=Case(lambda x: lax.top_k(x, 4)[0][-1], "f32[64]"),
)

test_argmax_by_two_reductions = near_misses(
    "argmax_by_two_reductions",
    negating_the_least_integer_wraps=Case(lambda x: x.argmin(1), "i32[64, 1024]"),
    it_runs_down_columns=Case(lambda x: x.argmax(0), "f32[256, 256]"),
    it_is_small=Case(jnp.argmax, LONG),
)

test_sort_short_axis = near_misses(
    "sort_short_axis",
    only_xla_knows_the_order_of_ties=Case(lambda x: jnp.argsort(x, stable=False), ROWS),
    the_order_of_signed_zeros_shows=Case(lambda x: jnp.sort(x, stable=False), ROWS, numerics="exact"),
    the_rows_are_long=Case(jnp.argsort, "f32[64, 64]"),
    the_rows_are_few=Case(jnp.argsort, "f32[50, 12]"),
)


def _ranks(x, index):
    return jnp.argsort(_by_keys(x, index)[1])


test_invert_permutation = near_misses(
    "invert_permutation",
    the_key_is_an_argument=Case(jnp.argsort, "i32[1024]"),
    the_key_is_a_sort_of_one_array=Case(lambda x: jnp.argsort(lax.sort(x)), "i32[1024]"),
    the_key_is_of_another_operation=Case(lambda x: jnp.argsort(lax.top_k(x, 1024)[1]), "f32[2048]"),
    the_first_sort_runs_along_another_axis=Case(
        lambda x: jnp.argsort(_by_keys(x, lax.broadcasted_iota("int32", x.shape, 0))[1], 0), "f32[32, 32]"
    ),
    it_is_small=Case(lambda x: jnp.argsort(jnp.argsort(x)), "f32[16]"),
    the_key_is_no_permutation=Case(_ranks, LONG, "i32[1024]"),
    the_indices_wrap=Case(lambda x: _ranks(x, lax.iota("int8", 1024)), LONG),
    the_indices_are_copies_of_one=Case(
        lambda x: _ranks(x, lax.broadcast_in_dim(lax.iota("int32", 1), (1024,), (0,))), LONG
    ),
)

test_sort_floats_as_integers = near_misses(
    "sort_floats_as_integers",
    they_are_integers=Case(jnp.sort, "i32[1024]"),
)

test_sort_packed_keys = near_misses(
    "sort_packed_keys",
    one_array_needs_no_index=Case(jnp.sort, "i32[1024]"),
    each_word_takes_a_sort=Case(lambda *xs: jnp.lexsort(xs), *[LONG] * 3, declines="3 words"),
)
