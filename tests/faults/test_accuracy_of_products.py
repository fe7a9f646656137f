"""Programs and data on which another order of a sum of products is far less accurate than `jax.jit`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accuracy import assert_as_accurate, both, f32, normal, uniform
from jax import lax
from jax.nn import one_hot
from support import assert_same_results, fired

import jaxshape


def _eye(k=0):
    return jnp.eye(256, k=k)


def _places(count, length, seed=0):
    return np.random.default_rng(seed).integers(0, length, count, np.int32)


def _equal(*shape):
    return np.full(shape, 0.37, np.float32)


@pytest.mark.parametrize(
    "stencil",
    [
        lambda: _eye(1) + _eye(-1) - 2 * _eye(),
        lambda: 2 * _eye() - (_eye(1) + _eye(-1)),
        lambda: _eye(1) + _eye(-1) - _eye() - _eye(),
        lambda: jnp.roll(_eye(), 1, 1) + jnp.roll(_eye(), -1, 1) - 2 * _eye(),
    ],
)
def test_second_differences_in_any_order_of_bands(stencil):
    x = 1e5 + normal(256, 8)
    assert "reorder_contractions" in fired(lambda x: stencil() @ x, x)
    assert_as_accurate(lambda x: (stencil() @ x)[1:-1], x)


def test_sum_of_differences():
    assert_as_accurate(lambda x: ((_eye(-1) - 2 * _eye() + _eye(1)) * x).sum(), _equal(256))


def test_row_sums_of_differences():
    central = jnp.asarray(f32(np.eye(128, k=1) - np.eye(128, k=-1)) / 2)
    total = lambda x, b: (x.T @ ((jnp.diag(jnp.sum(central, 1)) - central) @ b)).sum()
    assert_as_accurate(jax.grad(total), normal(128, 3), 1e5 + normal(128, 128))


def test_difference_of_a_matrix_and_itself():
    plain, ours = both(lambda a, x: x @ (a - a), 1e20 * normal(256, 256), 1e20 * normal(3, 256))
    np.testing.assert_array_equal(ours, plain)


def test_batch_of_differences_between_rows():
    along = jax.vmap(lambda i, j, x, w: (one_hot(i, 256) - one_hot(j, 256)) @ x @ w, (0, None, 0, None))
    assert_as_accurate(along, _places((3, 256), 256), _places(256, 256, 1), 1e4 + normal(3, 256, 64), uniform(64))


@pytest.mark.parametrize("rows", [16384, 16411])
def test_gram_matrix_of_many_equal_rows_times_a_vector(rows):
    assert_as_accurate(lambda x, v: x.T @ x @ v, _equal(rows, 16), uniform(16))


def test_gram_matrix_of_long_rows_times_a_vector():
    assert_as_accurate(lambda x, v: x @ x.T @ v, _equal(16, 2**17), uniform(16))


@pytest.mark.parametrize(
    ("formula", "shapes"),
    [
        ("btd,bte,e->d", [(7, 50, 128), (7, 50, 128), (128,)]),
        ("btd,bte,be->bd", [(3, 509, 32), (3, 509, 32), (3, 32)]),
        ("bdt,bet,be->bd", [(2, 16, 5000), (2, 16, 5000), (2, 16)]),
        ("dbt,ebt,e->d", [(16, 3, 2000), (16, 3, 2000), (16,)]),
    ],
)
def test_long_products_with_a_vector_keep_their_axes(formula, shapes):
    chain = lambda *xs: jnp.einsum(formula, *xs, optimize=[(0, 1), (0, 1)])
    arguments = [normal(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    assert "reorder_contractions" in fired(chain, *arguments)
    assert_same_results(chain, *arguments)


def test_small_terms_are_added_to_a_table_once():
    moved = lambda table, i, x: table + one_hot(i, 256).T @ x - table
    assert_as_accurate(moved, 1 + uniform(256, 64), _places(500, 4), 5e-8 * uniform(500, 64))


def test_one_crowded_class_among_thousands():
    labels = np.where(uniform(8192) < 0.9, 7, _places(8192, 2000))
    assert_as_accurate(lambda i, x: one_hot(i, 2000).T @ x, labels, _equal(8192, 4))


@pytest.mark.parametrize(
    "picks",
    [
        lambda s, i, j: (one_hot(i, 256) @ s, s[i, j]),
        lambda s, i, j: (s[:, i].T, s[j, i]),
        lambda s, i, j: (s[i], s[i + 256 * (j < 0)][np.arange(8), j]),
        lambda s, i, j: (s[i], (s[i + 256 * (j < 0)] * one_hot(j, 256)).sum(1)),
    ],
)
def test_entry_equals_itself_however_it_is_picked(picks):
    def matches(a, b, i, j):
        rows, own = picks(a @ b.T / 8, i, j)
        return (rows == own[:, None]).sum(1)

    plain, ours = both(matches, normal(256, 32), normal(256, 32, seed=1), _places(8, 256), _places(8, 256, 1))
    np.testing.assert_array_equal(ours, plain)


def test_entry_of_an_outer_product_equals_itself():
    def matches(u, c, d, j):
        s = jnp.diag(d) - (u @ c) @ (u @ c).T
        return (s[:8] == s[np.arange(8), j][:, None]).sum(1)

    plain, ours = both(matches, normal(256, 1), normal(1, 1), normal(256), _places(8, 256))
    np.testing.assert_array_equal(ours, plain)


def _adapted(x, w, a, b):
    return x @ (w + a @ b)


def _cancelling():
    a, b = normal(512, 4), normal(4, 512)
    return normal(8, 512), f32(1e-4 * normal(512, 512) - a @ b), a, b


@pytest.mark.parametrize(
    "fun",
    [
        lambda x, w, a, b: lax.map(lambda t: _adapted(x, w * t, a * t, b), jnp.ones(3, x.dtype)),
        lambda x, *xs: lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, _adapted(c[1], *xs)), (0, x))[1],
    ],
)
def test_terms_that_cancel_in_a_loop(fun):
    assert_as_accurate(fun, *_cancelling())


def test_callback_sees_the_checked_value_once():
    seen = []

    def logged(*arguments):
        jax.debug.callback(seen.append, y := _adapted(*arguments), ordered=True)
        return y

    result = jaxshape.optimize(logged, strict=True)(*_cancelling())
    jax.effects_barrier()
    assert "reorder_contractions" in fired(logged, *_cancelling())
    np.testing.assert_array_equal(seen, [result])


@pytest.mark.parametrize(
    "fun",
    [
        lambda eye, p, v: (eye[1:] - eye[:-1]) @ p @ v,
        lambda eye, p, v: (eye[1:] - eye[:-1]) / v[0] @ p @ v,
        lambda eye, p, v: jnp.sign(eye[1:] - eye[:-1]) @ p @ v,
        lambda eye, p, v: ((jnp.diag((w := jnp.roll(eye, 1, 0) + jnp.roll(eye, -1, 0)).sum(1)) - w) @ p).sum(1),
    ],
)
def test_differences_that_are_made_from_an_argument(fun):
    assert_as_accurate(fun, np.eye(256, dtype=np.float32), 1e6 + normal(256, 256).cumsum(0), normal(256))


def test_an_underflow_in_rows_of_other_units():
    units = np.where(np.arange(256) % 2, np.float32(1e-25), np.float32(1))
    a, b, v = normal(256, 256) / units, normal(256, 256).T * units[:, None], normal(256) * np.float32(1e-15)
    assert_as_accurate(lambda a, b, v: a @ b @ v, a, b, v)


def test_a_first_step_that_cancels_the_start_of_a_running_sum():
    fun = lambda start, xs: lax.scan(lambda total, x: (total + jnp.outer(x, abs(x)), None), start, xs)[0]
    xs = np.concatenate([np.full((1, 64), -1e4, np.float32), normal(199, 64) / 10])
    start = np.full((64, 64), 1e8, np.float32)
    assert "contract_after_loop" in fired(fun, start, xs)
    assert_as_accurate(fun, start, xs)


def test_a_large_checked_result_is_not_copied_and_still_falls_back():
    fun = lambda u, v, a: (jnp.eye(512) - jnp.outer(u, v)) @ a
    a, v = normal(512, 512), normal(512)
    compiled = jaxshape.optimize(fun, strict=True).lower(v, v, a).compile()
    assert " conditional(" in compiled.as_text()
    assert compiled.memory_analysis().temp_size_in_bytes < a.nbytes / 2
    assert_as_accurate(fun, v * np.float32(1e-30), v * np.float32(1e30), a * np.float32(1e10))


@pytest.mark.parametrize("after", [lambda y: y, jnp.log])
def test_one_row_that_underflows_beside_ordinary_ones(after):
    a, b = f32(np.eye(256)), np.ones((256, 256), np.float32)
    a[1, 1], b[1] = 1e25, 1e-25
    assert_as_accurate(lambda a, b, v: after(a @ b @ v), a, b, np.full(256, 1e-15, np.float32))


def test_one_row_that_underflows_under_a_logarithm():
    a, b = f32(np.eye(256)), np.ones((256, 256), np.float32)
    a[1, 1], b[1] = 1e12, 1e-35
    assert_as_accurate(lambda a, b, v: jnp.log(a @ b @ v), a, b, np.full(256, 1e-8, np.float32))


@pytest.mark.parametrize("after", [lambda y: jnp.log((y**2).mean(0)), lambda y: jnp.tanh(100 * y)])
def test_one_fitted_column_that_is_magnified(after):
    u, v = np.round(2 * normal(256, 4)), np.round(2 * normal(4, 256))
    w = u @ v + normal(256, 256) * f32(np.where(np.arange(256) == 7, 1e-4, 10))
    residuals = lambda w, u, v, x: after(x @ (w - u @ v))
    assert "reorder_contractions" in fired(residuals, w, u, v, normal(8, 256))
    assert_as_accurate(residuals, w, u, v, normal(8, 256))


@pytest.mark.parametrize(("rows", "padding", "scale"), [(256, 0, 1), (255, 0, 1e-28), (255, 200, 1)])
def test_integer_differences_of_any_shape_and_scale(rows, padding, scale):
    d = (np.eye(rows, 256, k=1) - np.eye(rows, 256)).astype(np.int32)
    d[:padding] = d[255:] = 0
    assert_as_accurate(lambda d, p, v: d @ p @ v, d, f32(scale * (1e6 + normal(256, 256).cumsum(0))), normal(256))


def test_a_square_mask_hides_rows_that_would_overflow():
    x = normal(256, 256) * f32(np.where(np.arange(256) < 9, 1, 1e30))[:, None]
    assert_as_accurate(lambda m, x, v: m @ x @ v, np.diag(np.arange(256) < 9), x, 1e10 * normal(256))


def test_a_factor_with_one_tiny_row():
    e = np.zeros((256, 8), np.float32)
    e[3] = 1e-25
    assert_as_accurate(lambda a, b, e: a @ b @ e, 1e25 * normal(256, 256), 1e-20 * normal(256, 256, seed=1), e)


def test_a_transposed_matrix_of_many_equal_rows_times_a_vector():
    assert_as_accurate(lambda a, v: a.T @ v, _equal(32768, 256), np.full(32768, 2.0**-15, np.float32))


def test_the_results_of_one_rewrite_share_a_check():
    def fun(a, b, v, w):
        m = a @ b
        return -jnp.abs(m @ v), w @ m

    args = 1e25 * normal(256, 256), 1e-20 * normal(256, 256, seed=1), 1e-25 * normal(256), 1e20 * normal(256, seed=1)
    checks = [x for x in jaxshape.explain(fun, *args).after.eqns if x.primitive.name == "checked"]
    assert [len(x.outvars) for x in checks if x.outvars[0].aval.ndim] == [2]
    for place in range(2):
        assert_as_accurate(lambda *xs, place=place: (both := fun(*xs))[place] + 0 * both[1 - place], *args)


@pytest.mark.parametrize(
    "differences",
    [
        lambda i, j: one_hot(i, 256) - one_hot(j, 256),
        lambda i, j: _eye() - jnp.roll(_eye(), 1, 1),
        lambda i, j: (i[:, None] == jnp.arange(256)).astype(int) - (j[:, None] == jnp.arange(256)),
    ],
)
@pytest.mark.parametrize("columns", [(), (3,)])
def test_differences_do_not_move_to_the_other_side_of_an_offset(differences, columns):
    def fun(i, j, x, p):
        d = differences(i, j)
        return jax.grad(lambda p: ((x.T @ (d @ p)) ** 2).sum())(p)

    assert_as_accurate(fun, _places(256, 256), _places(256, 256, 1), normal(256, *columns), 1e5 + normal(256, 256))


@pytest.mark.parametrize(
    "differences",
    [
        lambda: f32(np.eye(256) - np.roll(np.eye(256), 1, 1)),
        lambda: jnp.diff(_eye(), 2, 0),
        lambda: jnp.kron(jnp.diff(jnp.eye(16), axis=0), jnp.eye(16)),
    ],
)
@pytest.mark.parametrize(
    "program",
    [
        lambda d, p, v: v[: len(d)] @ (d @ p) @ v,
        lambda d, p, v: (v[: len(d), None] * (d @ p)).sum(0),
        lambda d, p, v: jax.grad(lambda p: ((d @ p @ v) ** 2).sum())(p),
        lambda d, p, v: d.T @ d @ p @ v,
    ],
)
def test_differences_of_an_offset_in_longer_products(program, differences):
    assert_as_accurate(lambda p, v: program(differences(), p, v), 1e5 + normal(256, 256), normal(256))
