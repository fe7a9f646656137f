"""Whatever `jax.jit` takes comes through whole. `exported` forces the rewritten graph to be the one that runs."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify, io_callback
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support import assert_close, assert_lowers_as_jit, assert_same_results, draw, fired, primitives, report

import jaxshape


@jaxshape.rule(lax.sinh_p)
def sinh_by_exp(node):
    (x,) = node.inputs
    return (jnp.exp(x) - jnp.exp(-x)) / 2


exported = functools.partial(jaxshape.optimize, rules=[sinh_by_exp], strict=True)
X = np.linspace(-1, 1, 8, dtype=np.float32)
TABLE = jnp.arange(800.0).reshape(100, 8)

twice_p = Primitive("twice")
twice_p.def_impl(lambda x: 2 * x)
twice_p.def_abstract_eval(lambda x: x)
mlir.register_lowering(twice_p, mlir.lower_fun(lambda x: 2 * x, multiple_results=False))


@jax.custom_vjp
def clipped(x):
    return jnp.sinh(x)


clipped.defvjp(lambda x: (jnp.sinh(x), None), lambda _, g: (jnp.clip(g, -0.1, 0.1),))


def with_ref(x):
    ref = jax.new_ref(x)
    before = ref[...]
    ref[0] = jnp.sinh(x[1])
    lax.fori_loop(0, 2, lambda i, _: ref.__setitem__(i + 1, jnp.sinh(ref[i])), None)
    return before, ref[...]


def wide(x):
    with jax.enable_x64():
        return jnp.sinh(x.astype(jnp.float64)).astype(jnp.float32)


PROGRAMS = {
    "pytrees": lambda x: {"a": [jnp.sinh(x), None], "b": (x, 3)},
    "constants": lambda x: TABLE @ jnp.sinh(x) + np.arange(100, dtype=np.float32),
    "weak types": lambda x: (jnp.sinh(2.0), jnp.sinh(jnp.asarray(1.0)) * x.astype(jnp.float16).size),
    "complex": lambda x: jnp.sinh(x * 1j),
    "x64 inside": wide,
    "keys": lambda x: (
        jax.random.split(jax.random.key(1)),
        jax.random.normal(jax.random.key(2)) + jnp.sinh(x),
    ),
    "empty": lambda x: jnp.sinh(x[:0]),
    "scan": lambda x: lax.scan(lambda c, y: (jnp.sinh(c / 2) + y, c), 0.0, x),
    "while": lambda x: lax.while_loop(lambda c: jnp.sinh(c) < 9, lambda c: jnp.sinh(c) + 1, x[-1]),
    "cond": lambda x: lax.cond(x[0] < 0, lambda: jnp.sinh(x) * TABLE[1], lambda: x),
    "checkpoint": jax.grad(lambda x: jax.checkpoint(lambda y: jnp.cosh(y * np.arange(8.0)))(x).sum() ** 0.5),
    "custom derivatives": lambda x: clipped(jax.nn.relu(x)),
    "nested jit": lambda x: jax.jit(lambda y: jax.jit(jnp.sinh)(y) + x)(x),
    "callback": lambda x: jnp.sinh(jax.pure_callback(np.cos, jax.typeof(x), x)),
    "refs": with_ref,
    "unknown primitive": lambda x: twice_p.bind(jnp.sinh(x)),
    "solve": lambda x: jnp.linalg.solve(jnp.eye(8) + jnp.outer(x, x), jnp.sinh(x)),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_program_comes_through(name):
    fun, x = PROGRAMS[name], jnp.asarray(X)
    assert_close(exported(fun)(x), jax.jit(fun)(x))
    found = report(fun, x, rules=[sinh_by_exp])
    assert "sinh" not in primitives(found.after)
    jax.extend.core.check_jaxpr(found.after.jaxpr)


@pytest.mark.parametrize("name", ["pytrees", "keys", "while", "custom derivatives", "nested jit", "unknown primitive"])
def test_nothing_to_gain_lowers_as_under_jit(name):
    assert_lowers_as_jit(PROGRAMS[name], X)


@pytest.mark.parametrize(
    "options", [{"check": True}, {"tune": True}, {"mode": "stepwise"}, {"shapes": ("n",), "buckets": "pow2"}], ids=str
)
def test_options_keep_wide_types_that_the_function_turns_on(options, tmp_path, monkeypatch):
    def fun(x):
        with jax.enable_x64():
            return jnp.sort(x.astype(jnp.float64) / 3)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    x = np.cos(np.arange(1000, dtype=np.float32))
    got = jaxshape.optimize(fun, strict=True, **options)(x)
    assert got.dtype == np.float64
    np.testing.assert_allclose(got, jax.jit(fun)(x), rtol=1e-14)


def test_static_and_keyword_arguments():
    def fun(x, mode, *, scale, flip=False):
        return getattr(jnp, mode)(x) * (-scale if flip else scale)

    optimized = exported(fun, static_argnums=1, static_argnames=["mode", "flip"])
    assert_close(optimized(X, "sinh", scale=2.0, flip=True), -2 * jnp.sinh(X))
    assert_close(optimized(X, mode="cos", scale=2.0), 2 * jnp.cos(X))


def test_donation():
    x = jnp.asarray(X) + 0
    assert_close(exported(lambda x: jnp.sinh(x), donate_argnames="x")(x), jnp.sinh(X))
    assert x.is_deleted()


def test_effects_keep_their_order_and_count():
    seen = []

    def fun(x):
        for index in (0, 0, 1):
            io_callback(lambda y: seen.append(round(float(y), 2)), None, jnp.sinh(x[index]), ordered=True)
        lax.map(lambda y: jax.debug.callback(lambda _: seen.append("loop"), jnp.sinh(y), ordered=True), x[:2])

    exported(fun)(X)
    jax.effects_barrier()
    assert [x for x in seen if x != "loop"] == [-1.18, -1.18, -0.78]
    assert seen.count("loop") == 2


def test_refs_as_arguments_and_closed_over():
    outer, given = jax.new_ref(jnp.zeros(8)), jax.new_ref(jnp.asarray(X))

    @exported
    def fun(ref):
        outer[...] += jnp.sinh(ref[...])
        ref[0] = 5.0

    fun(given)
    assert_close(outer[...], jnp.sinh(X))
    assert given[0] == 5


def test_stateful_draws_and_signed_zeros_are_not_merged():
    def fun(x):
        draws = [lax.rng_uniform(x[0], x[-1], (99,)) for _ in range(2)]
        return (
            (draws[0] != draws[1]).any(),
            jnp.signbit(jnp.sinh(x[-1]) * 0.0),
            jnp.signbit(jnp.sinh(x[-1]) * -0.0),
        )

    assert [bool(x) for x in exported(fun)(X)] == [True, False, True]


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_shardings(axis_type):
    mesh = jax.make_mesh((4,), ("x",), axis_types=(axis_type,))
    x = jax.device_put(TABLE / 800, NamedSharding(mesh, P("x")))
    inner = jax.shard_map(
        lambda y: lax.psum(jnp.sinh(y), "x") + jnp.sinh(y), mesh=mesh, in_specs=P("x"), out_specs=P("x")
    )
    fun = lambda x: (inner(x), (jnp.sinh(x)[:, None] * jnp.ones((3, 8))).sum(-1))
    with jax.set_mesh(mesh):
        got, want = exported(fun)(x), jax.jit(fun)(x)
        assert "sinh_by_exp" in fired(fun, x, rules=[sinh_by_exp])
    assert_close(got, want)
    assert [y.sharding for y in got] == [y.sharding for y in want]


@pytest.mark.parametrize("call", ["shard_map", "checkpoint"])
def test_a_new_constant_in_a_body_that_cannot_hold_constants(call):
    @jaxshape.rule(lax.iota_p, gain="none")
    def table_for_range(x):
        """A range is a constant."""
        return np.arange(x.size, dtype=x.dtype)

    body = lambda y: jnp.sinh(y * (jnp.arange(len(y)) + 1) / 8) ** 2
    mesh = jax.make_mesh((4,), ("x",), axis_types=(AxisType.Auto,))
    mapped = jax.shard_map(body, mesh=mesh, in_specs=P("x"), out_specs=P("x"))
    fun = mapped if call == "shard_map" else jax.grad(lambda x: jax.checkpoint(body)(x).sum())
    assert "table_for_range" in fired(fun, X, rules=[table_for_range])
    assert_close(jaxshape.optimize(fun, strict=True, rules=[table_for_range, sinh_by_exp])(X), jax.jit(fun)(X))


def test_transform_inside_shard_map():
    mesh = jax.make_mesh((4,), ("x",), axis_types=(AxisType.Auto,))
    body = lambda y: lax.psum(jnp.sinh(y), "x") * jnp.sinh(y)
    mapped = lambda f: jax.jit(jax.shard_map(f, mesh=mesh, in_specs=P("x"), out_specs=P("x")))
    assert_close(mapped(jaxshape.transform(body, rules=[sinh_by_exp], strict=True))(X), mapped(body)(X))


def _scalar(x):
    y = lax.scan(lambda c, v: (jnp.sinh(c / 2) + v, c), 0.0, jax.nn.relu(x))[1]
    return (jnp.sinh(x) * y * TABLE[0]).sum()


TRANSFORMATIONS = {
    "grad": jax.grad,
    "jit of value_and_grad": lambda f: jax.jit(jax.value_and_grad(f)),
    "jacfwd": jax.jacfwd,
    "hessian": jax.hessian,
    "reverse over reverse": lambda f: jax.jacrev(jax.grad(f)),
    "vmap": lambda f: lambda x: jax.vmap(f)(jnp.stack([x, -x])),
    "linearize": lambda f: lambda x: jax.linearize(f, x)[1](x),
    "checkpoint": lambda f: jax.grad(jax.checkpoint(f)),
    "grad of scan": lambda f: jax.grad(lambda x: lax.scan(lambda c, _: (c + f(x * c / 99), 0), 1.0, length=2)[0]),
    "checkify": lambda f: lambda x: checkify.checkify(f, errors=checkify.nan_checks)(x)[1],
    "export": lambda f: lambda x: jax.export.export(jax.jit(f))(x).call(x),
    "eval_shape": lambda f: lambda x: jnp.zeros_like(jax.eval_shape(f, x)),
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_outer_transformations(name):
    x = jnp.asarray(X).at[3].set(0)  # at the kink of relu
    outer = TRANSFORMATIONS[name]
    assert_close(outer(exported(_scalar))(x), outer(jax.jit(_scalar))(x))


def test_custom_vjp_survives():
    assert_close(jax.grad(exported(lambda x: 9 * clipped(x).sum()))(X), jnp.full(8, 0.1, jnp.float32))


def test_custom_vmap_survives():
    marked = jax.custom_batching.custom_vmap(jnp.sinh)
    marked.def_vmap(lambda size, batched, x: (x + 100, True))
    assert_close(jax.vmap(exported(marked))(X), jnp.asarray(X + 100))


def test_keep_leaves_its_operations_as_written():
    fun = lambda x: jaxshape.keep(jnp.sinh)(x).sum() + jnp.sinh(2 * x).sum()
    assert primitives(report(fun, X, rules=[sinh_by_exp]).after)["sinh"] == 1
    assert_close(jax.grad(exported(fun))(X), jax.grad(lambda x: (jnp.sinh(x) + jnp.sinh(2 * x)).sum())(X))


def test_inner_optimize_steps_aside_unless_it_is_stricter():
    outer = lambda **inner: report(lambda x: jaxshape.optimize(jnp.sinh, **inner)(x), X, rules=[sinh_by_exp])
    assert "sinh" not in primitives(outer().after)
    assert "sinh" in primitives(outer(numerics="exact").after)


def test_a_chain_of_many_equations_hits_no_recursion_limit():
    def fun(x):
        for index in range(3000):
            x = lax.sin(x) if index % 7 else lax.sinh(x)
        return x

    assert "sinh" not in primitives(report(fun, *draw("f32[2]"), rules=[sinh_by_exp]).after)


def _beyond_single_precision(a):
    """Float32 would lose all of `a` beside the offset."""
    with jax.enable_x64():
        shifted = a.astype(jnp.float64) + 1e9
        return (jnp.sort(shifted)[:, 0] - 1e9 + (shifted.max(0) - 1e9).sum()).astype(jnp.float32) / a.shape[0]


@pytest.mark.parametrize("mode", ["fused", "stepwise"])
def test_wide_types_inside_a_body_stay_wide(mode):
    (a,) = draw("f32[8, 256]")
    fun = lambda p, a: lax.cond(p, _beyond_single_precision, lambda a: a[:, 0], a)
    assert "select_used_ranks" in fired(fun, True, a)
    assert_same_results(fun, jnp.array(True), a, mode=mode)


def test_wide_types_stay_wide_in_a_bucket():
    assert_same_results(_beyond_single_precision, *draw("f32[5, 3]"), shapes=("n, 3",), buckets="pow2")
