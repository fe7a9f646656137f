"""A selection of rows moves up through the work that made them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir
from support import assert_close, assert_same_results, draw, equations, fired, report

import jaxshape
from jaxshape.ir.indexing import TABLE, Index, Window, declare

X, W = draw("f32[256, 48]", "f32[48, 48]")
W = W / 7


def layers(x, w):
    return jnp.tanh(jax.nn.standardize(jnp.tanh(x @ w + 1)) @ w) + x


def product_rows(fun, *args):
    after = report(fun, *args).after
    return [eqn.outvars[0].aval.size // 48 for eqn in equations(after) if eqn.primitive.name == "dot_general"]


SELECTIONS = {
    "last": (lambda y, i: y[-1], 1),
    "strided": (lambda y, i: y[3:40:8, :5], 5),
    "dynamic": (lambda y, i: y[i[0]], 1),
    "clamped": (lambda y, i: lax.dynamic_slice_in_dim(y, i[2], 4), 4),
    "indexed": (lambda y, i: y[i], 4),
    "filled": (lambda y, i: jnp.take(y, i.reshape(2, 2), axis=0), 4),
    "clipped": (lambda y, i: jnp.take(y, i, axis=0, mode="clip"), 4),
    "elements": (lambda y, i: y.at[i, i % 48].get(mode="fill", fill_value=9), 4),
    "reshaped": (lambda y, i: y.reshape(64, 4, 48)[i[0]], 4),
    "two": (lambda y, i: y[:2].sum(0) + y[-2:], 2),
}


@pytest.mark.parametrize("name", SELECTIONS)
def test_only_the_selected_rows_are_computed(name):
    select, rows = SELECTIONS[name]
    fun = lambda x, w, i: select(layers(x, w), i)
    args = X, W, jnp.array([7, -2, 300, -999])
    assert max(product_rows(fun, *args)) == rows
    assert_same_results(fun, *args)


def test_the_last_query_attends_to_every_key():
    def fun(x, w):
        q, k, v = jnp.tanh(x @ w), jnp.sin(x @ w.T), jnp.cos(x)
        scores = jnp.where(jnp.tri(256, dtype=bool), q @ k.T, -jnp.inf)
        return layers(jax.nn.softmax(scores) @ v, w)[-2]

    assert [rows for rows in product_rows(fun, X, W) if rows > 8] == [256]  # only the keys
    assert_same_results(fun, X, W)


@pytest.mark.parametrize(
    "through",
    [
        lambda y, w: lax.scan(lambda h, row: (jnp.sin(h @ w + row), h), y, w[:3])[1].sum(0),
        lambda y, w: lax.while_loop(lambda c: c[0] < w[0, 0] + 2, lambda c: (c[0] + 1, jnp.sin(c[1] @ w)), (0, y))[1],
        lambda y, w: lax.cond(w[0, 0] > 0, lambda: y @ w, lambda: jnp.sin(y)),
    ],
)
def test_rows_pass_through_loops_and_branches(through):
    fun = lambda x, w: through(jnp.tanh(x @ w), w)[-2:]
    assert max(product_rows(fun, X, W)) == 2
    assert_same_results(fun, X, W)


def test_a_narrowed_draw_keeps_its_values():
    fun = lambda key: jax.random.bits(key, (512, 256)).max(1)[100:103]
    assert "narrow_to_used_rows" in fired(fun, jax.random.key(3))
    np.testing.assert_array_equal(*(f(jax.random.key(3)) for f in (jaxshape.optimize(fun, strict=True), fun)))


def test_a_sum_over_the_rows_still_sees_them_all():
    fun = lambda x, w: layers(jax.nn.softmax(x @ w, 0), w)[-1]
    assert max(product_rows(fun, X, W)) == 256
    assert_same_results(fun, X, W)


def test_a_draw_with_the_older_threefry_is_made_whole():
    def last_rows(key):
        with jax.threefry_partitionable(False):
            return jax.random.uniform(key, (512, 64))[-2:]

    assert_same_results(last_rows, jax.random.key(0))


@pytest.mark.parametrize("derive", [lambda key, _: jax.random.split(key), jax.random.fold_in])
def test_keys_that_draw_together_are_derived_whole(derive):
    keys = jax.random.split(jax.random.key(0, impl="unsafe_rbg"), 2**16)
    assert_same_results(lambda keys: jax.random.key_data(jax.vmap(derive)(keys, jnp.arange(2**16)))[-2:], keys)


def test_two_gathers_that_keep_equal_shares_do_not_swap_forever():
    fun = jax.grad(lambda u, i, j: jnp.sqrt(jnp.square(u[:, None] - u).sum(-1) + 1)[i, j].sum())
    args = *draw("f32[256, 8]"), np.arange(64, dtype=np.int32) * 3, np.arange(64, dtype=np.int32) % 7
    assert_same_results(fun, *args)


def _convolved(y, padding, stride=1, dilation=1):
    taps = jnp.cos(jnp.arange(48 * 3.0)).reshape(48, 1, 3)
    numbers = "NHC", "OIH", "NHC"
    return lax.conv_general_dilated(y[None], taps, [stride], [padding], None, [dilation], numbers, 48)[0]


WINDOWED = {
    "reversed": lambda y: y[::-1, ::-1],
    "strided": lambda y: y[5:250:2, 1:],
    "padded": lambda y: lax.pad(y, 7.0, [(3, -20, 0), (1, 0, 0)]),
    "rolled": lambda y: jnp.roll(y, 4, 0),
    "split": lambda y: jnp.multiply(*jnp.split(y, 2)),
    "convolved": lambda y: _convolved(y, (5, 3), stride=2, dilation=2),
    "cropped": lambda y: _convolved(y, (-3, -7), stride=3),
    "twice": lambda y: _convolved(jnp.cos(_convolved(y, (2, 0))), (1, 1)),
    "pooled": lambda y: lax.reduce_window(y, -np.inf, lax.max, (5, 1), (2, 1), "SAME"),
    "regrouped": lambda y: y.reshape(4, 64, 48).transpose(1, 0, 2),
}
PLACED = {
    "first": lambda y, i: y[:2],
    "last": lambda y, i: y[-5::2],
    "dynamic": lambda y, i: lax.dynamic_slice_in_dim(y, i, 3, allow_negative_indices=False),
}


@pytest.mark.parametrize("place", PLACED)
@pytest.mark.parametrize("name", WINDOWED)
def test_rows_pass_through_windows(name, place):
    fun = lambda x, w, i: PLACED[place](jnp.sin(WINDOWED[name](jnp.tanh(x @ w))), i)
    assert max(product_rows(fun, X, W, 0), default=0) <= 32
    optimized, plain = jaxshape.optimize(fun, strict=True), jax.jit(fun)
    for i in (-1, 1, 2, 3, 40, 78, 124, 235, 252, 999) if place == "dynamic" else (0,):
        assert_close(optimized(X, W, i), plain(X, W, i))


def test_listed_rows_pass_through_slices_reversals_and_reshapes():
    fun = lambda x, w, i: jnp.sin(jnp.tanh(x @ w).reshape(2, 128, 48)[:, 100:3:-3])[:, i]
    args = X, W, jnp.array([7, -2, 300, 0])
    assert product_rows(fun, *args) == [8]
    assert_same_results(fun, *args)


def test_ranges_that_overlap_are_computed_once():
    fun = lambda x, w: (lambda y: y + _convolved(y, (2, 0)))(jnp.tanh(x @ w))[-1]
    assert product_rows(fun, X, W) == [3]
    assert_same_results(fun, X, W)


def test_a_row_that_is_compared_with_its_window_has_one_rounding():
    is_peak = lambda y: y == lax.reduce_window(y, -np.inf, lax.max, (3, 1), (1, 1), "SAME")
    assert product_rows(lambda x, w, i: is_peak(x @ w)[i], X, W, 5) == [256]


def test_evenly_listed_rows_pass_through_a_convolution():
    fun = lambda x, w: _convolved(jnp.tanh(x @ w), (1, 1))[jnp.arange(3) + 9]
    assert product_rows(fun, X, W) == [5]
    assert_same_results(fun, X, W)


def test_one_entry_in_the_index_table_lets_rows_pass_a_new_primitive(request):
    neighbours_p, meaning = Primitive("neighbours"), lambda y: y[2:] * y[:-2]
    neighbours_p.def_impl(meaning)
    neighbours_p.def_abstract_eval(lambda y: y.update(shape=(y.shape[0] - 2, y.shape[1])))
    mlir.register_lowering(neighbours_p, mlir.lower_fun(meaning, multiple_results=False))
    declare(neighbours_p, lambda _: [Index((0,), (0,), windows=(Window(size=2, dilation=2),)), Index((1,), (1,))])
    request.addfinalizer(lambda: TABLE.pop(neighbours_p))
    fun = lambda x, w, i: neighbours_p.bind(jnp.tanh(x @ w))[i]
    assert product_rows(fun, X, W, 77) == [3]
    assert_same_results(fun, X, W, 77)


@pytest.mark.parametrize("shape", [(), (5,), (2, 3)])
def test_picked_entries_of_a_batch(shape):
    pick = lambda x, w, i: (jnp.tanh(x @ w) + jnp.arange(48.0)).at[i, i % 7].get(mode="fill", fill_value=9)
    places = np.resize(np.int32([3, 255, -2, 999, 40, 0, 17]), (2, *shape))
    args = jnp.stack([X, -X]), jnp.stack([W, W.T]), places
    assert "compute_used_entries" in fired(jax.vmap(pick), *args, disable=["narrowing"])
    assert_same_results(jax.vmap(pick), *args, disable=["narrowing"])
