"""`optimize(f, shapes=...)`, and symbolic sizes under `explain` and `jax.export`."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export
from sized_programs import PROGRAMS, arguments, assert_same, gradient, scaled_gradient
from support import assert_close, draw, primitives

import jaxshape

optimize = functools.partial(jaxshape.optimize, strict=True)


def counted(fun):
    @functools.wraps(fun)
    def wrapper(*args, **kwargs):
        wrapper.traces += 1
        return fun(*args, **kwargs)

    wrapper.traces = 0
    return wrapper


def test_ten_sizes_trace_once():
    fun = counted(lambda x, y: (x * y).mean(0) / x.shape[0])
    optimized = optimize(fun, shapes=("b, 10", "b, 10"))
    for b in range(1, 11):
        x = np.full((b, 10), 2, np.float32)
        np.testing.assert_allclose(optimized(x, x), np.full(10, 4 / b), rtol=1e-6)
    assert fun.traces == 1
    optimized.clear_cache()
    optimized(x, x)
    assert fun.traces == 2


@pytest.mark.parametrize(
    ("shapes", "given", "message"),
    [
        (("b, 10", "b, 10"), [(3, 10), (4, 10)], "argument y has size 4 on axis 0.*needs 3; b is 3 from axis 0 of x"),
        (("b, 10", "b, 10"), [(3, 10), (3, 9)], "argument y has size 9 on axis 1.*needs 10"),
        (("b, 10", "b, 10"), [(3,), (3, 10)], r"argument x has shape \(3,\), of rank 1.*rank 2"),
        (("b", None), [(0,), ()], "argument x has size 0 on axis 0.*at least 1"),
        (("2*b", None), [(5,), ()], r"argument x has size 5 on axis 0.*2\*b for a whole number"),
        (("a*b", None), [(6,), ()], "cannot be solved for"),
        (("b",), [(3,), (3,)], "1 specs, but the call has 2"),
        (("b", "b", "b"), [(3,), (3,)], "3 specs, but the call has 2"),
        (({"a": "b"}, None), [(3,), (3,)], "does not match the structure of argument x"),
    ],
)
def test_a_call_that_does_not_fit_is_refused_before_donation(shapes, given, message):
    args = [jnp.asarray(np.ones(shape, np.float32)) for shape in given]
    with pytest.raises(ValueError, match=message):
        optimize(lambda x, y: x + y, shapes=shapes, donate_argnums=0)(*args)
    assert not args[0].is_deleted()


@pytest.mark.parametrize(("shapes", "error"), [(3, TypeError), ((("b", 10),), TypeError), (("b +",), ValueError)])
def test_a_bad_spec_is_refused_at_once(shapes, error):
    with pytest.raises(error, match="shapes"):
        optimize(jnp.sin, shapes=shapes)


@pytest.mark.parametrize("shapes", [({"x": "n, ...", "y": "_, n + 1"}, None, "m"), ({"x": "n, 2", "y": None}, "m")])
def test_pytrees_placeholders_keywords_and_static_arguments(shapes):
    fun = counted(lambda tree, power, z: tree["x"].sum() ** power + tree["y"].sum() + z.sum())
    optimized = optimize(fun, shapes=shapes, static_argnames="power")
    tree = {"x": np.ones((3, 2), np.float32), "y": np.ones((5, 4), np.float32)}
    assert [optimized(tree, 2, z=np.ones(m, np.float32)) for m in (1, 2)] == [57, 58]
    assert fun.traces == 1
    assert optimized(tree, 1, np.ones(1, np.float32)) == 27
    with pytest.raises(ValueError, match=r"argument tree\['x'\] has size 0"):
        optimized({**tree, "x": np.ones((0, 2), np.float32)}, 2, np.ones(1))


def test_a_reshape_that_traces_can_still_fail():
    optimized = optimize(lambda x: jax.lax.reshape(jax.lax.reshape(x, (2, 3)), x.shape), shapes=("a, b",))
    assert optimized(np.ones((3, 2), np.float32)).shape == (3, 2)
    with pytest.raises(TypeError, match="reshape"):
        optimized(np.ones((2, 5), np.float32))


def test_python_that_needs_a_size_is_traced_for_each_with_one_warning():
    fun = lambda x: sum(x[i] for i in range(x.shape[0]))
    optimized = jaxshape.optimize(fun, shapes=("n",))
    with pytest.warns(jaxshape.OptimizationWarning, match="for each size") as caught:
        assert [optimized(np.ones(n, np.float32)) for n in (2, 3)] == [2, 3]
    assert len(caught) == 1
    with pytest.raises(ValueError, match="cannot be traced with symbolic sizes"):
        optimize(fun, shapes=("n",))(np.ones(2))


BRANCHES = {
    "equal": lambda x: x.sum() if x.shape[0] == 6 else x.max(),
    "unequal": lambda x: x.sum() if x.shape != (6,) else x.max(),
    "truth": lambda x: x.sum() if x.shape[0] % 2 else x.max(),
}


@pytest.mark.parametrize("name", BRANCHES)
def test_a_branch_on_a_size_is_taken_as_under_jit(name):
    fun, before = counted(BRANCHES[name]), dict(vars(type(export.symbolic_shape("n")[0])))
    arrays = [np.ones(n, np.float32) for n in (5, 6, 7)]
    assert list(map(optimize(fun, shapes=("n",)), arrays)) == list(map(BRANCHES[name], arrays))
    assert fun.traces == 2
    with pytest.warns(jaxshape.OptimizationWarning, match=r"comparison of sizes at .*test_shapes.py:\d+"):
        assert list(map(optimize(fun, shapes=("n",), buckets="pow2"), arrays)) == list(map(BRANCHES[name], arrays))
    assert dict(vars(type(export.symbolic_shape("n")[0]))) == before


def test_a_branch_in_an_inner_jit_counts_for_later_traces():
    inner = jax.jit(BRANCHES["equal"])
    optimized = optimize(lambda x, k: inner(x) * k, shapes=("n",), static_argnums=1)
    assert [optimized(np.ones(n, np.float32), k) for n, k in [(5, 1), (6, 2)]] == [1, 12]


@pytest.mark.filterwarnings("error::jaxshape.OptimizationWarning")
@pytest.mark.parametrize("shift", [1, -2])
def test_a_remainder_that_jax_hands_on_is_a_size_like_any_other(shift):
    fun = counted(lambda x: jnp.roll(x, shift, 0))
    optimized = optimize(fun, shapes=("n, 4",), buckets="pow2")
    for x in draw("f32[2, 4]", "f32[3, 4]", "f32[5, 4]"):
        assert_close(optimized(x), np.roll(x, shift, 0), 0)
    assert fun.traces == 1


@pytest.mark.filterwarnings("ignore::jaxshape.OptimizationWarning")
def test_jax_own_tests_of_parity_count_too():
    loss = lambda x: jnp.abs(jnp.fft.rfft(x)).sum() + jnp.fft.rfftfreq(x.shape[0]).sum() * x[0]
    spectrum = lambda x: jnp.abs(jnp.fft.rfft(x)).sum()
    inside = optimize(jax.grad(loss), shapes=("n",))
    outside = jax.grad(optimize(spectrum, shapes=("n",), buckets="pow2"))
    for x in draw("f32[3]", "f32[4]"):
        assert_close(inside(x), jax.jit(jax.grad(loss))(x))
        assert_close(outside(x), jax.jit(jax.grad(spectrum))(x))


def test_a_bucket_of_one_size_settles_a_branch():
    optimized = optimize(lambda x: -x if x.shape[0] == 1 else x, shapes=("n",), buckets="pow2")
    with warnings.catch_warnings(action="error"):
        assert [optimized(np.ones(n, np.float32))[0] for n in (1, 3)] == [-1, 1]


@pytest.mark.parametrize("pairs", [lambda n: n * (n + 1) / 2, lambda n: n * (n + 1) // 2])
def test_arithmetic_on_a_size_does_not_overflow(pairs):
    fun, x = lambda x: x[0] * pairs(x.shape[0]), np.ones(50_000, np.float32)
    np.testing.assert_allclose(optimize(fun, shapes=("n",))(x), 1_250_025_000, rtol=1e-6)
    with pytest.warns(jaxshape.OptimizationWarning, match="overflows"):
        np.testing.assert_allclose(optimize(fun, shapes=("n",), buckets="pow2")(x), 1_250_025_000, rtol=1e-6)


def test_a_mistake_raises_what_jit_raises():
    with warnings.catch_warnings(action="error"), pytest.raises(TypeError, match=r"\(3,\).*\(4,\)"):
        jaxshape.optimize(lambda x, y: x + y, shapes=("a", "b"))(np.ones(3), np.ones(4))


@pytest.mark.parametrize("name", ["softmax", "custom_vjp", "scan"])
def test_derivatives_are_those_of_the_original(name):
    program = PROGRAMS[name]
    args = arguments(3)
    assert_same(jax.jit(gradient(optimize(program, shapes=("n, 4", None))))(*args), jax.jit(gradient(program))(*args))


def test_custom_derivatives_survive_to_second_order():
    fun = lambda x: (jax.nn.relu(x) * x + scaled_gradient(x.shape[0], x)).sum()
    x = np.array([0, 1, -1], np.float32)
    second = lambda f: jax.jit(jax.jacrev(jax.grad(f)))(x)
    assert_close(second(optimize(fun, shapes=("n",))), second(fun))


def test_operations_that_hold_their_own_types():
    """As `searchsorted` and `ldexp` do since jax 0.12."""
    fun = lambda x: jnp.sum(jnp.ldexp(x, 2) * jnp.searchsorted(np.float32([-1, 0, 1]), x))
    x = np.float32([0.5, -0.5, 2])
    assert_close(jax.jit(jax.value_and_grad(optimize(fun, shapes=("n",))))(x), (np.float32(26), np.float32([8, 4, 12])))


@pytest.mark.filterwarnings("ignore:.*CustomRoot keeps its sizes")
def test_an_operation_that_holds_traced_functions():
    halve = lambda v: jax.lax.custom_root(lambda x: 2 * x - v, v, lambda _, x: x / 2, lambda _, y: y / 2)
    assert_close(jaxshape.optimize(halve, shapes=("n",))(np.float32([1, 4])), np.float32([0.5, 2]))


def test_vmap_sees_the_spec_without_its_axis():
    (x,) = draw("f32[2, 5]")
    assert_close(jax.vmap(optimize(jnp.mean, shapes=("n",)))(x), x.mean(1))


def test_slices_are_slices_once_the_size_is_known():
    after = jaxshape.explain(optimize(lambda x: x[1:] - x[:-1], shapes=("n",)), *draw("f32[5]")).after
    assert primitives(after) == {"slice": 2, "sub": 1}


@pytest.mark.parametrize("options", [{}, {"shapes": ("b, 4", None)}, {"shapes": ("b, 4", None), "buckets": "pow2"}])
def test_export(options):
    program = PROGRAMS["attention"]
    types = jax.ShapeDtypeStruct(export.symbolic_shape("n, 4"), jnp.float32), arguments(1)[1]
    optimized = optimize(program, **options)
    exported = export.export(jax.jit(optimized) if "buckets" in options else optimized)(*types)
    for n in (1, 3):
        assert_same(exported.call(*arguments(n)), jax.jit(program)(*arguments(n)))
