"""`optimize(f, shapes=..., buckets=...)`."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from sized_programs import DIFFERENTIABLE, PROGRAMS, arguments, assert_same, gradient

import jaxshape
from jaxshape.ir.builder import from_jaxpr
from jaxshape.ir.export import to_jaxpr
from jaxshape.shapes.padding.softmax import Softmaxes

pytestmark = pytest.mark.filterwarnings("error::jaxshape.OptimizationWarning")
bucketed = functools.partial(jaxshape.optimize, strict=True, shapes=("n, 4", None), buckets={"n": (8, 16)})


@contextlib.contextmanager
def compilations():
    seen = []

    def listen(event, *_, fun_name=None, **__):
        if event.endswith("backend_compile_duration"):
            seen.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


@pytest.mark.parametrize("name", PROGRAMS)
def test_padding_cannot_be_seen(name):
    program, args = PROGRAMS[name], arguments(5)
    assert_same(bucketed(program)(*args), jax.jit(program)(*args))


@pytest.mark.parametrize("name", ["nans_in_padding", "attention", "convolution", "custom_vjp", "scan"])
def test_gradients_keep_to_the_buckets(name):
    program = DIFFERENTIABLE[name]
    loss = bucketed(lambda x, w: sum(jnp.sin(y).sum() for y in jax.tree.leaves(program(x, w))))
    assert_same(jax.grad(loss, (0, 1))(*arguments(5)), jax.jit(gradient(program))(*arguments(5)))
    args = arguments(6)
    with compilations() as seen:
        jax.grad(loss, (0, 1))(*args)
    assert not seen


def test_forward_mode_vmap_second_order_and_an_outer_jit():
    fun = lambda x, w: jnp.log(jnp.square(x @ w)).mean()
    x, w = arguments(3)
    for transform in (
        lambda f: jax.jvp(f, (x, w), (x, w)),
        lambda f: jax.vmap(f, (2, None))(jnp.stack([x, x + 1], 2), w),
        lambda f: jax.hessian(f, 1)(x, w),
        lambda f: jax.jit(jax.grad(f))(x, w),
    ):
        assert_same(transform(bucketed(fun)), transform(jax.jit(fun)))


def test_each_bucket_compiles_once_and_nothing_else_does():
    calls = [arguments(n) for n in range(1, 17)]
    optimized = bucketed(lambda x, w: x @ w - x.mean(), buckets="pow2")
    with compilations() as seen:
        results = [optimized(*args) for args in calls]
    assert len(seen) == 5
    for (x, w), result in zip(jax.device_get(calls), results, strict=True):
        assert isinstance(result, jax.Array)
        np.testing.assert_allclose(result, x @ w - x.mean(), atol=1e-5)


def test_two_variables_of_which_one_has_buckets():
    fun = lambda x: (x.reshape(-1).cumsum(), x.mean(1))
    optimized = bucketed(fun, shapes=("b, n",))
    for shape in ((2, 3), (3, 7)):
        x = np.arange(shape[0] * shape[1], dtype=np.float32).reshape(shape)
        assert_same(optimized(x), jax.jit(fun)(x))


@pytest.mark.parametrize(
    ("operation", "fun"),
    [
        ("fft", lambda x, w: jnp.fft.fft(x, axis=0)),
        ("random_bits", lambda x, w: x + jax.random.normal(jax.random.key(0), x.shape)),
        ("pure_callback", lambda x, w: jax.pure_callback(np.flip, jax.ShapeDtypeStruct(x.shape, x.dtype), x)),
        ("cholesky", lambda x, w: jnp.linalg.cholesky(x @ x.T + jnp.eye(x.shape[0]))),
    ],
)
def test_what_cannot_be_masked_warns_once_and_runs_at_the_exact_size(operation, fun):
    optimized = bucketed(fun)
    line = rf"{operation} at .*test_buckets.py:{fun.__code__.co_firstlineno}"
    with pytest.warns(jaxshape.OptimizationWarning, match=line) as caught:
        for n in (3, 9):
            assert_same(optimized(*arguments(n)), jax.jit(fun)(*arguments(n)))
    assert len(caught) == 1


def test_a_size_that_shrinks_as_the_bucket_fills_runs_at_the_exact_size():
    fun = lambda x, w: jnp.arange(x.shape[0] % 4).sum()
    with pytest.warns(jaxshape.OptimizationWarning, match="smaller when the bucket is full"):
        assert bucketed(fun)(*arguments(7)) == 3


def test_a_derivative_that_needs_the_size_runs_at_the_exact_size():
    fun = lambda x, w: x.prod()
    with pytest.warns(jaxshape.OptimizationWarning, match="cannot transform"):
        assert_same(jax.grad(bucketed(fun))(*arguments(3)), jax.grad(jax.jit(fun))(*arguments(3)))


def test_a_scan_has_its_effects_once_for_each_true_step():
    seen = []

    def fun(x, w):
        return lax.scan(lambda c, row: (c, jax.debug.callback(seen.append, row[0], ordered=True)), 0, x)

    x, w = arguments(3)
    bucketed(fun)(x, w)
    jax.effects_barrier()
    np.testing.assert_array_equal(seen, np.asarray(x)[:, 0])


def test_nans_in_the_padding_do_not_trip_the_debugging_aids():
    with jax.debug_nans(True):
        assert bucketed(lambda x, w: x / x, check=True)(*arguments(3)).shape == (3, 4)


def test_keys_weak_types_and_placement_come_through():
    keys, weak = jax.random.split(jax.random.key(0), 3), jnp.full(3, 2.0)
    placed = jax.device_put(np.arange(3, dtype=np.float16), jax.devices()[1])
    results = bucketed(lambda k, a, b: (k[::-1], a * b, a), shapes="n")(keys, weak, placed)
    assert (results[0] == keys[::-1]).all() and results[2].weak_type
    assert results[1].dtype == np.float16 and results[1].devices() == placed.devices()


def test_an_axis_that_is_not_padded_may_be_sharded():
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("d",))
    x, w = arguments(6)
    across = jax.device_put(x, jax.NamedSharding(mesh, jax.P(None, "d")))
    optimized = bucketed(lambda x, w: x - x.mean(0))
    assert optimized(across, w).sharding.is_equivalent_to(across.sharding, 2)
    with pytest.warns(jaxshape.OptimizationWarning, match="sharded along a padded axis"):
        along = optimized(jax.device_put(x, jax.NamedSharding(mesh, jax.P("d"))), w)
    np.testing.assert_allclose(along, optimized(across, w), atol=1e-6)


def test_a_size_past_the_largest_bucket_is_refused_before_donation():
    optimized = bucketed(lambda x, w: w + x.sum(), donate_argnames="w")
    x, w = arguments(17)
    with pytest.raises(ValueError, match="n is 17, past its largest bucket, 16"):
        optimized(x, w)
    optimized(arguments(3)[0], w)
    assert w.is_deleted()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"shapes": None}, ValueError, "needs shapes"),
        ({"buckets": {"m": (4,)}}, ValueError, r"names 'm'.*\['n'\]"),
        ({"buckets": "pow3"}, ValueError, "pow2"),
        ({"buckets": {"n": ()}}, ValueError, "positive integers"),
        ({"buckets": {"n": (4, 0)}}, ValueError, "positive integers"),
        ({"buckets": {"n": (4, 10**400)}}, ValueError, "larger than any array"),
        ({"buckets": (4, 8)}, TypeError, "mapping"),
    ],
)
def test_bad_buckets_are_refused_at_once(options, error, message):
    with pytest.raises(error, match=message):
        bucketed(jnp.add, **options)


def test_a_softmax_is_masked_once_and_keeps_its_nans():
    def fun(x, w):
        weights = jax.nn.softmax(x.T)
        return weights, weights.sum(1), weights @ jnp.ones_like(x)

    x, w = map(np.array, arguments(3))
    x[:, 0], x[1, 1], x[2, 2] = -np.inf, np.inf, np.nan
    assert_same(bucketed(fun)(x, w), jax.jit(fun)(x, w))

    types = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 4"), np.float32), w
    after = to_jaxpr(from_jaxpr(jax.make_jaxpr(lambda x, w: jax.nn.softmax(x.T))(*types))).jaxpr
    assert Softmaxes(after).zero_padded[after.outvars[0]] == 1


def test_a_reshape_that_fits_some_sizes_is_checked_for_each():
    fun = lambda x, w: lax.reshape(x, (x.shape[0] // 2, 8)).max(0, initial=0)
    optimized = bucketed(fun)
    assert_same(optimized(*arguments(6)), jax.jit(fun)(*arguments(6)))
    with pytest.warns(jaxshape.OptimizationWarning, match="reshape"), pytest.raises(TypeError, match="reshape"):
        optimized(*arguments(5))


def test_a_function_that_needs_bounds_on_a_size_is_traced_for_each_bucket():
    table = np.arange(64, dtype=np.float32).reshape(16, 4)
    fun = lambda x, w: (x + jnp.asarray(table)[: x.shape[0]]).mean(0) * (2 if x.shape[0] > 2 else 3)
    optimized, calls = bucketed(fun, buckets="pow2"), [arguments(n) for n in (2, 5, 6, 8)]
    with compilations() as seen:
        results = [optimized(*args) for args in calls]
    assert len(seen) == 2
    assert_same(results, [jax.jit(fun)(*args) for args in calls])


def test_products_are_reordered_before_masks_come_between_them():
    reordered = []

    @jaxshape.rule(lax.dot_general_p)
    def note_product(x):
        if x.shape[0] == 256:  # of the masked program
            reordered.append(x.ndim == 1)

    x = np.ones((200, 200), np.float32)
    options = {"buckets": "pow2", "rules": [note_product], "numerics": "fast"}  # a check keeps the order as written
    optimized = bucketed(lambda a, b, v: a @ b @ v, shapes=("n, n", "n, n", "n"), **options)
    np.testing.assert_array_equal(optimized(x, x, x[0]), np.full(200, 200 * 200))
    assert reordered and all(reordered)


def test_methods():
    class Model:
        @jaxshape.optimize(shapes=(None, "n, 4"), buckets="pow2", static_argnums=0)
        def pool(self, x):
            return x.mean()

    x, _ = arguments(3)
    assert_same(Model().pool(x), x.mean())
    assert jaxshape.explain(Model().pool, x).before.in_avals[0].shape == (3, 4)


def test_an_operation_that_needs_its_sizes_runs_at_each_size():
    """Since jax 0.12, `searchsorted` asks for the length of its table only when it is lowered."""
    search = jaxshape.optimize(lambda table, x: jnp.searchsorted(table, x), shapes=("n", "m"), buckets="pow2")
    with pytest.warns(jaxshape.OptimizationWarning, match="for each size"):
        assert search(jnp.arange(5.0), jnp.array([1.5, 9, 3])).tolist() == [2, 5, 3]
