import jax.numpy as jnp
from guards import Case, near_misses
from jax import lax


def _selecting(select, index="i32[4]", rows=256, **options):
    return Case(lambda x, w, i: select(jnp.tanh(x @ w), i), f"f32[{rows}, 64]", "f32[64, 64]", index, **options)


def _blocks(y, starts, height):
    numbers = lax.GatherDimensionNumbers((1, 2), (), (0,))
    return lax.gather(y, starts[:, None], numbers, (height, 64), mode="fill")


test_narrow_to_used_rows = near_misses(
    "narrow_to_used_rows",
    nothing_is_cut=Case(jnp.sin, "f32[3]", spares="jaxshape.rules.demand.walk._walk"),
    it_is_returned_whole_too=_selecting(lambda y, _: (y, y[-1])),
    its_values_choose_the_row=_selecting(lambda y, _: y[jnp.argmax(y[:, :63].sum(1) + y[:, 63])]),
    most_rows_are_kept=_selecting(lambda y, _: y[1:]),
    no_row_is_kept=_selecting(lambda y, i: _blocks(y, i, 1), "i32[0]", disable=["constants"]),
    xla_narrows_it=Case(lambda x: jnp.tanh(x)[-1], "f32[256, 64]"),
    the_size_is_unknown=_selecting(lambda y, i: y[i], rows="n"),
    no_unsigned_index_is_negative=_selecting(lambda y, i: _blocks(y, i, 1), "u32[4]"),
    the_size_does_not_fit_the_index=_selecting(lambda y, i: _blocks(y, i, 1), "i8[4]"),
    each_index_takes_several_rows=_selecting(lambda y, i: _blocks(y, i, 2)),
    an_axis_of_size_one_is_not_indexed=Case(
        lambda x, w, i: lax.gather(jnp.cumsum(x @ w, 0), i, lax.GatherDimensionNumbers((), (0, 1), (0,)), (1, 1)),
        "f32[256, 64]",
        "f32[64, 64]",
        "i32[4, 1]",
    ),
)
