"""The surface of `optimize`, its options, and what happens when a rule is wrong."""

import functools
import inspect
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import assert_close, draw, import_or_skip, lowered, primitives

import jaxshape

X = np.linspace(-1, 1, 8, dtype=np.float32)


@jaxshape.rule(lax.sinh_p)
def sinh_by_exp(node):
    return (jnp.exp(node.inputs[0]) - jnp.exp(-node.inputs[0])) / 2


@jaxshape.rule(lax.cosh_p)
def wrong_cosh(node):
    return jnp.exp(node.inputs[0])


@jaxshape.rule(lax.cosh_p)
def raises(node):
    raise KeyError("oops")


@jaxshape.rule(lax.cosh_p)
def wrong_shape(node):
    return node.inputs[0][:1]


@jaxshape.rule(lax.cosh_p)
def wrong_dtype(node):
    return node.inputs[0].astype(jnp.float16)


@jaxshape.rule(lax.cosh_p)
def not_an_array(node):
    return {"a": 1}


@jaxshape.rule(lax.cosh_p)
def never_done(node):
    return jnp.cosh(-node.inputs[0])


def hyperbolic(x):
    """Both."""
    return jnp.sinh(x) + 2 * jnp.cosh(x)


def test_it_is_a_jitted_function():
    optimized = jaxshape.optimize(numerics="exact")(hyperbolic)
    assert type(optimized) is type(jax.jit(hyperbolic))
    assert (optimized.__wrapped__, optimized.__name__, optimized.__doc__) == (
        hyperbolic,
        "hyperbolic",
        "Both.",
    )
    assert inspect.signature(optimized) == inspect.signature(hyperbolic)
    assert optimized.eval_shape(X).shape == (8,)
    assert_close(optimized.lower(X).compile()(X), hyperbolic(X))


@pytest.mark.parametrize("options", [{}, {"check": True}])
def test_it_binds_as_a_method_and_traces_once(options):
    traces = []

    class Model:
        @jaxshape.optimize(static_argnums=0, rules=[sinh_by_exp], **options)
        def apply(self, x):
            traces.append(self)
            return jnp.sinh(x)

    model = Model()
    for _ in range(3):
        assert_close(model.apply(X), jnp.sinh(X))
    assert traces == [model]
    assert "sinh" not in primitives(jaxshape.explain(model.apply, X).after)


def counted(x):
    counted.traces += 1
    return x


def test_optimizing_a_function_again_finds_it_compiled():
    counted.traces = 0
    for _ in range(3):
        jaxshape.optimize(counted)(X)
    assert counted.traces == 1
    assert jaxshape.optimize(counted).traces == 1


def test_debug_nans_names_the_operation():
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="encountered in log"):
        jaxshape.optimize(lambda x: 2 * jnp.log(x))(X)


def test_key_reuse_is_checked_as_under_jit():
    with jax.debug_key_reuse(True):
        key = jax.random.key(0)
        jaxshape.optimize(lambda key: 1)(key)
        with pytest.raises(jax.errors.KeyReuseError, match="already consumed"):
            jaxshape.optimize(lambda key: jax.random.normal(key) + jax.random.normal(key))(key)


def test_a_mistake_in_the_function_raises_what_jit_raises():
    def branchy(value):
        return 1 if value["a"] > 0 else 0

    with pytest.raises(jax.errors.TracerBoolConversionError, match=r"(?s)branchy.*argument value\['a'\]"):
        jaxshape.optimize(branchy)({"a": 1.0})
    with pytest.raises(TypeError, match="not a valid JAX type"):
        jaxshape.optimize(lambda x: "text")(X)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"numerics": "quick"}, ValueError, "'exact', 'real' or 'fast'"),
        ({"numeric": "real"}, TypeError, "Did you mean 'numerics'"),
        ({"disable": ["cals"]}, ValueError, "Did you mean 'calls'"),
        ({"disable": [3]}, TypeError, "names"),
        ({"rules": [jnp.sin]}, TypeError, "@jaxshape.rule"),
        ({"strict": "yes"}, TypeError, "True or False"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        jaxshape.optimize(hyperbolic, **options)


@pytest.mark.parametrize("rule", [raises, wrong_shape, wrong_dtype, not_an_array, never_done], ids=lambda x: x.name)
def test_a_failing_rule_warns_once_and_the_original_runs(rule):
    optimized = jaxshape.optimize(hyperbolic, rules=[rule])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for x in (X, X[:3]):
            assert_close(optimized(x), hyperbolic(x))
    assert [(x.category, rule.name in str(x.message)) for x in caught] == [(jaxshape.OptimizationWarning, True)]
    with pytest.raises(RuntimeError, match=rule.name):
        jaxshape.optimize(hyperbolic, rules=[rule], strict=True)(X)


@pytest.mark.parametrize("rules", [[sinh_by_exp, wrong_cosh], [wrong_cosh]])
def test_check_names_the_rule_at_fault_before_anything_is_donated(rules):
    x = jnp.asarray(X) + 0
    with pytest.raises(jaxshape.MismatchError, match=r"rule wrong_cosh .*test_api.py:\d+ \(hyperbolic\)"):
        jaxshape.optimize(hyperbolic, rules=rules, check=True, donate_argnums=0)(x)
    assert not x.is_deleted()


def test_check_accepts_an_output_that_is_all_rounding_error():
    @jaxshape.rule(lax.reduce_sum_p)
    def add_from_the_end(node):
        return functools.reduce(jnp.add, node.inputs[0][::-1])

    def residue(x):
        return (x - jnp.cumsum(x)[-1] / len(x)).sum()

    x = jnp.sin(jnp.arange(40.0)) + 1
    got, want = jaxshape.optimize(residue, rules=[add_from_the_end], check=True)(x), jax.jit(residue)(x)
    assert abs(want) / 100 < abs(got - want) < 1e-4


@pytest.mark.parametrize("options", [{}, {"check": True}, {"shapes": ("n",)}, {"mode": "stepwise"}], ids=str)
def test_it_survives_cloudpickle_as_a_jitted_function_does(options):
    cloudpickle = import_or_skip("cloudpickle")
    optimized = jaxshape.optimize(lambda x: jaxshape.keep(jnp.negative)(x), **options)
    assert optimized(jnp.ones(2)).tolist() == [-1, -1]
    assert cloudpickle.loads(cloudpickle.dumps(optimized))(jnp.ones(3)).tolist() == [-1, -1, -1]


def test_the_environment_switches_it_off(monkeypatch):
    monkeypatch.setenv("JAXSHAPE_DISABLE", "1")
    assert lowered(jaxshape.optimize(hyperbolic, rules=[wrong_cosh]), X) == lowered(jax.jit(hyperbolic), X)
    assert jaxshape.transform(hyperbolic) is hyperbolic


def test_transform_runs_without_a_jit_too():
    transformed = jaxshape.transform(functools.partial(hyperbolic), rules=[wrong_cosh])
    assert_close(transformed(X), jnp.sinh(X) + 2 * jnp.exp(X))
    with pytest.raises(ValueError, match="Use optimize"):
        jaxshape.transform(hyperbolic, check=True)


def test_both_passes_of_an_outer_gradient_keep_the_name_of_the_function(monkeypatch):
    def loss(a, v):
        return jnp.tanh(a @ a @ v).sum()

    names = []
    listener = lambda outcome: names.append(outcome.original.jaxpr.debug_info.func_name)
    monkeypatch.setattr("jaxshape.api.transform.listeners", [listener])
    jax.jit(jax.grad(jaxshape.optimize(loss), (0, 1))).lower(*draw("f32[128, 128]", "f32[128]"))
    assert [name.rpartition(".")[2] for name in names] == ["loss", "loss"]


def test_explain_gives_source_lines_and_reasons():
    @jaxshape.rule(lax.cosh_p)
    def hesitant(node):
        return "the moon is wrong"

    optimized = jaxshape.optimize(hyperbolic, rules=[sinh_by_exp, hesitant])
    report = jaxshape.explain(optimized, jax.ShapeDtypeStruct((8,), jnp.float32))
    line = inspect.getsourcelines(hyperbolic)[1] + 2
    assert [(x.rule, x.source.line) for x in report.rewrites] == [("sinh_by_exp", line)]
    assert [(x.rule, x.reason) for x in report.declined] == [("hesitant", "the moon is wrong")]
    assert "| return jnp.sinh(x) + 2 * jnp.cosh(x)" in str(report)
    assert_close(jax.extend.core.jaxpr_as_fun(report.after)(X), [hyperbolic(X)])
