import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
import pytest
from support import EVERY_OPTION, import_or_skip

import jaxshape

eqx = import_or_skip("equinox")
optax = import_or_skip("optax")

pytestmark = pytest.mark.filterwarnings("error::jaxshape.OptimizationWarning")

X = np.random.default_rng(0).standard_normal((64, 512)).astype(np.float32)
Y = np.tanh(X[:, :4])
OPTIMIZER = optax.sgd(0.05, momentum=0.9)


class Net(eqx.Module):
    """The low-rank update gives the optimizer something to rewrite."""

    down: jax.Array
    up: jax.Array
    head: eqx.nn.MLP

    def __init__(self):
        keys = jax.random.split(jax.random.key(0), 3)
        self.down = 0.1 * jax.random.normal(keys[0], (512, 4))
        self.up = 0.1 * jax.random.normal(keys[1], (4, 256))
        self.head = eqx.nn.MLP(256, 4, 16, 1, activation=jnp.tanh, key=keys[2])

    def __call__(self, x):
        return self.head(x @ (self.down @ self.up))


def step(model, state, x, y):
    loss, gradients = eqx.filter_value_and_grad(lambda model: ((jax.vmap(model)(x) - y) ** 2).mean())(model)
    updates, state = OPTIMIZER.update(gradients, state)
    return eqx.apply_updates(model, updates), state, loss


def start():
    model = Net()
    return model, OPTIMIZER.init(eqx.filter(model, eqx.is_array))


@pytest.mark.slow
def test_200_training_steps_follow_those_of_filter_jit():
    def losses(step):
        model, state = start()
        for _ in range(200):
            model, state, loss = step(model, state, X, Y)
            yield loss

    want, got = list(losses(eqx.filter_jit(step))), list(losses(jaxshape.equinox.optimize(step)))
    assert got[-1] < got[0] / 2
    np.testing.assert_allclose(got, want, rtol=1e-3)


@pytest.mark.filterwarnings("ignore:Some donated buffers")
def test_explain_and_compare_take_modules():
    model, state = start()
    optimized = jaxshape.equinox.optimize(step, donate="all")
    assert jaxshape.explain(optimized, model, state, X, Y).rewrites
    assert jaxshape.compare(optimized, model, state, X, Y).max_error < 1e-3
    assert not model.down.is_deleted()


def test_it_shares_no_program_with_filter_jit():
    def products(decorator):
        return decorator(Net.__call__).lower(model, X[0]).as_text().count("tensor<512x256xf32>")

    model = Net()
    assert products(jaxshape.equinox.optimize) == 0
    assert products(eqx.filter_jit) > 0
    assert products(jaxshape.equinox.optimize) == 0
    assert products(jaxshape.equinox.optimize(numerics="exact")) > 0


@pytest.mark.parametrize("options", [*EVERY_OPTION, {"check": True, "donate": "all-except-first"}], ids=str)
def test_leaves_that_are_not_arrays_pass_in_and_out_under_every_option(options):
    def apply(layer, x, *, label):
        return layer["activation"](x + layer["bias"]), label.upper()

    layer, optimized = {"activation": jnp.negative, "bias": jnp.ones(3)}, jaxshape.equinox.optimize(apply, **options)
    for rows in (3, 5, 5):
        y, label = optimized(layer, jnp.ones((rows, 3)), label="a")
        assert (y.tolist(), label) == ([[-2] * 3] * rows, "A")


@pytest.mark.parametrize(("options", "count"), [({}, 2), ({"shapes": (None, "b")}, 1)])
def test_wrapping_a_function_again_does_not_trace_it_again(options, count):
    traces = []

    def scale(factor, x):
        traces.append(x.shape)
        return factor * x

    for size in (2, 2, 3, 3):
        assert jaxshape.equinox.optimize(scale, **options)(2, jnp.ones(size)).tolist() == [2] * size
    assert len(traces) == count


def test_an_optimized_module_is_a_pytree_that_can_be_differentiated():
    layer = eqx.nn.Linear(3, 1, key=jax.random.key(0))
    gradient = eqx.filter_grad(lambda f: f(jnp.arange(3.0))[0])(jaxshape.equinox.optimize(layer))
    assert [leaf.tolist() for leaf in jax.tree.leaves(gradient)] == [[[0, 1, 2]], [1]]


def test_error_if_raises_the_error_of_equinox():
    root = jaxshape.equinox.optimize(lambda x: jnp.sqrt(eqx.error_if(x, x < 0, "negative input")))
    assert root(jnp.array(4.0)) == 2
    with pytest.raises(eqx.EquinoxRuntimeError, match="negative input"):
        root(jnp.array(-1.0))


@pytest.mark.parametrize("decorator", [jax.jit, jaxshape.optimize])
def test_plain_optimize_refuses_a_function_leaf_as_jax_jit_does(decorator):
    with pytest.raises(TypeError, match="abstract array"):
        decorator(lambda model, x: model(x))(eqx.nn.MLP(3, 1, 2, 1, key=jax.random.key(0)), jnp.ones(3))


def test_a_rewrite_inside_the_library_is_reported_at_the_line_that_calls_it():
    def first_row(layer, x):
        return jax.vmap(layer)(x)[0]

    report = jaxshape.explain(first_row, eqx.nn.Linear(512, 512, key=jax.random.key(0)), X)
    assert {rewrite.source.text for rewrite in report.rewrites} == {"return jax.vmap(layer)(x)[0]"}


def test_a_primitive_whose_jaxpr_has_its_constants_elsewhere_comes_through():
    weights = jnp.arange(3.0)
    scale = eqx.filter_closure_convert(lambda x: weights * x, weights)
    held = jax.extend.core.Primitive("held")
    held.def_abstract_eval(lambda x, jaxpr: x)
    function = lambda a, v: (a @ a @ v, held.bind(v, jaxpr=scale.jaxpr))
    assert jaxshape.explain(jaxshape.optimize(function, strict=True), X.T @ X, X[0]).rewrites
