"""Sums, steps and picked entries that a rewrite could round more often, or otherwise, than `jax.jit` does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accuracy import assert_as_accurate, both, f32, normal, uniform
from jax import lax
from jax.nn import one_hot

import jaxshape


def _rules(fun, *args):
    return {rewrite.rule for rewrite in jaxshape.explain(fun, *args).rewrites}


def _crowded(length, *shape):
    return (np.random.default_rng(0).zipf(1.5, shape) % length).astype(np.int32)


def _gradient(table, i):
    return jax.grad(lambda t: (t[i] ** 2).mean() / 2)(table)


def _moved(step):
    return lambda table, batches: lax.scan(lambda t, i: (step(t, i), None), table, batches)[0] - table


STEPS = {
    "descent": lambda t, i: t - 1e-3 * _gradient(t, i),
    "added update": lambda t, i: t + -1e-3 * _gradient(t, i),
    "no weight": lambda t, i: t + jax.grad(lambda t: 1e-7 * t[i].sum())(t),
    "subtracted": lambda t, i: t - jax.grad(lambda t: 1e-8 * t[i].sum())(t),
    "decayed": lambda t, i: t * (1 - 2.0**-23) - 1e-3 * _gradient(t, i),
    "weights by row": lambda t, i: t + _gradient(t, i) * (-1e-3 * t[:, :1]),
    "two lookups": lambda t, i: t - 1e-3 * (_gradient(t, i[:100]) + _gradient(t, i[100:])),
    "rows and a row": lambda t, i: t - 1e-5 * (_gradient(t, i) + _gradient(t, i[0])),
    "opposite lookups": lambda t, i: t + 3e3 * (_gradient(t, i) - _gradient(t, i.at[0].add(1))),
    "one_hot": lambda t, i: t + one_hot(i, len(t)).T @ (1e-8 * t[i]),
    "clipped": lambda t, i: t - 1e-8 * jnp.zeros_like(t).at[i * 4000].add(t[i], mode="clip"),
    "dropped": lambda t, i: t - 1e-8 * jnp.zeros_like(t).at[i * 4000].add(t[i], mode="drop"),
}


@pytest.mark.parametrize("name", STEPS)
def test_small_steps_reach_a_table(name):
    program, args = _moved(STEPS[name]), (1 + uniform(16384, 16), _crowded(16384, 8, 256))
    assert_as_accurate(program, *args)
    assert "add_written_entry" in _rules(program, *args)


@pytest.mark.parametrize(("length", "count"), [(2**14, 64), (2**17, 1024), (2**19, 1024)])
def test_steps_are_merged_for_any_length_of_table(length, count):
    program = _moved(lambda t, i: t - 1e-8 * jnp.zeros_like(t).at[i].add(t[i]))
    args = 1 + uniform(length), _crowded(length, 2, count)
    np.testing.assert_array_equal(*both(program, *args))
    assert "add_written_entry" in _rules(program, *args)


def test_steps_of_a_batch_of_tables():
    step = jax.vmap(lambda t, i: t - 1e-8 * jnp.zeros_like(t).at[:, i].add(t[:, i]))
    program, args = _moved(step), (1 + uniform(3, 4, 8192), _crowded(8192, 2, 3, 64))
    np.testing.assert_array_equal(*both(program, *args))
    assert "add_written_entry" in _rules(program, *args)


def test_windows_that_overlap_cancel_before_they_are_added():
    def step(t, i):
        spread = lambda rows, i: lax.dynamic_update_slice_in_dim(jnp.zeros_like(t), jnp.full((rows, 8), 1e4), i, 0)
        return t + 0.3 * (spread(4, i) - spread(2, i + 2) - spread(2, i)) + 1e-3

    args = uniform(256, 8), np.array([3, 100, 252], np.int32)
    assert_as_accurate(_moved(step), *args)


def test_updates_cancel_before_they_are_weighted():
    def program(u, i, a, b):
        return jnp.zeros((256, 256)).at[i, i[::-1]].add(u) * jnp.tanh(a @ b)

    u = f32([1e6, -1e6 + 1, 1e6, -1e6 + 2])
    args = u, np.full(4, 7, np.int32), normal(256, 8), normal(8, 256)
    assert_as_accurate(program, *args)
    assert "multiply_before_scatter" in _rules(program, *args)


@pytest.mark.parametrize(
    ("triangle", "rate", "scale"), [(jnp.tril, -0.17, 100), (jnp.triu, 0.17, 1e-6), (jnp.triu, 0.01, 1)]
)
def test_weighted_triangle_stays_in_range(triangle, rate, scale):
    def decayed(rates, x):
        total = jnp.cumsum(rates)
        return (triangle(jnp.ones((512, 512))) * jnp.exp(total)[:, None] * jnp.exp(-total)) @ x

    args = f32(np.full(512, rate)), f32(scale * normal(512, 4))
    assert_as_accurate(decayed, *args)
    assert "triangle_product_as_running_sum" in _rules(decayed, *args)


def test_weighted_triangle_does_not_underflow():
    weighted = lambda u, v, x: (jnp.tril(jnp.ones((512, 512))) * u[:, None] * v) @ x
    assert_as_accurate(weighted, f32(1e25 * uniform(512)), f32(1e-25 * uniform(512)), f32(1e-20 * normal(512, 4)))


def test_shared_factor_does_not_overflow():
    a = f32(3e38 * uniform(256, 256))
    assert_as_accurate(lambda x, a, b: x @ a + x @ b, f32(1e-20 * normal(512, 256)), a, a.T)


def test_shared_difference_keeps_a_small_term():
    def program(a, b):
        difference = jnp.asarray(f32(np.diff(np.eye(256), axis=0)))
        return difference @ a + difference @ b

    assert_as_accurate(program, f32(1e6 + normal(256, 256)), normal(256, 256, seed=1))


def _copies(count, *shape):
    return f32(np.broadcast_to(0.1 + uniform(*shape), (count, *shape)))


@pytest.mark.parametrize("rows", [251, 256])
def test_sum_of_equal_wide_rows(rows):
    assert_as_accurate(lambda x: x.sum(0), _copies(rows, 17000))


@pytest.mark.parametrize("depth", [1, 4])
def test_kernel_gradient_on_a_flat_image(depth):
    def loss(kernel, x, cotangent):
        layout = "NHWC", "HWIO", "NHWC"
        return (lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, layout, 16 // depth) * cotangent).sum()

    x = _copies(8 * 48 * 48, 16).reshape(8, 48, 48, 16)
    assert_as_accurate(jax.grad(loss), normal(3, 3, depth, 16), x, x + 1)


def test_sum_of_many_equal_chunks():
    program, args = lambda x, y: jnp.cumsum(jnp.cos(x @ y.T), 1).sum(0), (_copies(16384, 2), uniform(256, 2))
    chunked, plain = jaxshape.optimize(program, memory_limit=2**18)(*args), jax.jit(program)(*args)
    assert np.abs(chunked - plain).max() <= 1e-6 * np.abs(plain).max()


def test_doubled_products_at_the_end_of_the_range():
    program = lambda x, y, a: ((x * (2 * y)).sum(1), jnp.sort(a))
    x = np.full((256, 256), 1e-19, np.float32)
    ours, plain = (run(program)(x, x, normal(4096))[0] for run in (jaxshape.optimize, jax.jit))
    np.testing.assert_allclose(ours, plain, rtol=1e-6)


def _blur(x, g, h):
    return jax.scipy.signal.convolve2d(x, jnp.outer(g, h), "valid")


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_profiles_of_opposite_scales(scale):
    args = f32(scale * uniform(128, 128)), f32(scale * uniform(7)), f32(uniform(7, seed=1) / scale)
    assert_as_accurate(_blur, *args)
    assert "convolve_by_axes" in _rules(_blur, *args)


@pytest.mark.parametrize("is_table", [False, True])
def test_edge_filter_takes_its_difference_first(is_table):
    box, edge = np.ones(7, np.float32), f32([-1, 0, 0, 0, 0, 0, 1])
    by_table = lambda x: jax.scipy.signal.convolve2d(x, np.outer(box, edge), "valid")
    program, x = by_table if is_table else lambda x: _blur(x, box, edge), f32(1e4 + normal(128, 128))
    assert_as_accurate(program, x)
    assert "convolve_by_axes" in _rules(program, x)


@pytest.mark.parametrize("gap", [1e-4, 1.0])
def test_two_phases_of_a_hebbian_sum(gap):
    def program(xs, ys):
        def step(state, pair):
            (h, total), (x, y) = state, pair
            return (jnp.tanh(h + x), total + jnp.outer(h, x) + jnp.outer(h, -y)), None

        return lax.scan(step, (xs[0], jnp.zeros((128, 128))), (xs, ys))[0][1]

    xs = 1 + uniform(512, 128)
    args = xs, f32(xs + gap * normal(512, 128))
    assert_as_accurate(program, *args)
    assert any(x.rule == "contract_after_loop" and x.is_checked for x in jaxshape.explain(program, *args).rewrites)


def test_terms_of_a_running_loss_cancel_at_each_step():
    def program(w, xs, offsets):
        def step(state, pair):
            (h, total), (x, offset) = state, pair
            return (jnp.tanh(h + x), total + (1e4 + jnp.tanh(h @ w)) + offset), None

        return lax.scan(step, (xs[0], jnp.zeros(128)), (xs, offsets))[0][1]

    args = normal(128, 128), normal(512, 128), np.full((512, 128), -1e4, np.float32)
    assert_as_accurate(program, *args)
    assert "batch_after_loop" in _rules(program, *args)


def test_row_and_column_of_a_product_agree_where_they_cross():
    def program(q, d):
        scores = q @ d.T
        return scores[:8, :, None] == scores[None, :, :1].swapaxes(0, 1)[:8]

    np.testing.assert_array_equal(*both(program, normal(1024, 200), normal(1024, 200, seed=1)))


def test_picked_row_equals_itself_among_others():
    def program(x, w, i):
        y = jnp.tanh(x @ w / 16)
        return (y[i] == y[i[0]]).all(1)

    plain, ours = both(program, normal(2048, 300), normal(300, 256), np.arange(32, dtype=np.int32))
    assert plain[0]
    np.testing.assert_array_equal(ours, plain)


def test_picked_distance_equals_itself_among_others():
    def program(x, i, j):
        distances = ((x[:, None] - x) ** 2).sum(-1)
        return distances[i, j][:64] == distances[i[:64], j[:64]]

    i, j = np.random.default_rng(0).integers(0, 512, (2, 8192), np.int32)
    assert both(program, normal(512, 7), i, j)[1].all()
