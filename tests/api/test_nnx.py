import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import EVERY_OPTION, import_or_skip

import jaxshape

nnx = import_or_skip("flax.nnx")
optax = import_or_skip("optax")

pytestmark = pytest.mark.filterwarnings("error::jaxshape.OptimizationWarning")

X = np.random.default_rng(0).standard_normal((64, 128)).astype(np.float32)
LABELS = X[:, :4].argmax(1)


class Net(nnx.Module):
    """The low-rank update gives the optimizer something to rewrite."""

    def __init__(self):
        rngs = nnx.Rngs(0)
        self.down = nnx.Param(0.1 * jax.random.normal(rngs.params(), (128, 2)))
        self.up = nnx.Param(0.1 * jax.random.normal(rngs.params(), (2, 512)))
        self.norm = nnx.BatchNorm(512, rngs=rngs)
        self.dropout = nnx.Dropout(0.2, rngs=rngs)
        self.head = nnx.Linear(512, 4, rngs=rngs)

    def __call__(self, x):
        hidden = x @ (self.down[...] @ self.up[...])
        return self.head(self.dropout(jnp.tanh(self.norm(hidden))))


class Counter(nnx.Module):
    def __init__(self):
        self.count = nnx.Variable(jnp.zeros(3))

    def add(self, x, times=1):
        for _ in range(times):
            self.count[...] += x.sum(0)
        return 2 * x


def step(model, optimizer, x, labels):
    def loss(model):
        return optax.softmax_cross_entropy_with_integer_labels(model(x), labels).mean()

    value, gradients = nnx.value_and_grad(loss)(model)
    optimizer.update(model, gradients)
    return value


def start():
    model = Net()
    return model, nnx.Optimizer(model, optax.sgd(0.02, momentum=0.9), wrt=nnx.Param)


def arrays(*objects):
    leaves = jax.tree.leaves(nnx.state(objects))
    return [jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x for x in leaves]


@pytest.mark.slow
def test_200_training_steps_follow_those_of_nnx_jit():
    def train(step):
        state = start()
        return np.array([step(*state, X, LABELS) for _ in range(200)]), arrays(*state)

    (want, want_state), (got, got_state) = train(nnx.jit(step)), train(jaxshape.nnx.optimize(step))
    assert got[-1] < got[0] / 2
    np.testing.assert_allclose(got, want, rtol=1e-3)
    for a, b in zip(got_state, want_state, strict=True):
        np.testing.assert_allclose(a, b, atol=1e-3 if jnp.issubdtype(b.dtype, jnp.floating) else 0, rtol=0)


def test_explain_and_compare_see_the_whole_step_and_change_nothing():
    state, optimized = start(), jaxshape.nnx.optimize(step, donate_argnums=(0, 1))
    before = [np.array(x) for x in arrays(*state)]
    assert jaxshape.explain(optimized, *state, X, LABELS).rewrites
    assert jaxshape.compare(optimized, *state, X, LABELS).max_error < 1e-3
    np.testing.assert_equal([np.array(x) for x in arrays(*state)], before)


@pytest.mark.parametrize("options", [*EVERY_OPTION, {"graph": False}, {"check": True, "donate_argnums": 0}], ids=str)
def test_each_call_mutates_once_under_every_option(options):
    counter, add = Counter(), jaxshape.nnx.optimize(**options)(Counter.add)
    for rows in (3, 5, 5):
        np.testing.assert_array_equal(add(counter, jnp.ones((rows, 3))), np.full((rows, 3), 2))
    assert counter.count[...].tolist() == [13, 13, 13]


def test_it_binds_as_a_method_and_takes_static_arguments():
    class Fast(Counter):
        add = jaxshape.nnx.optimize(Counter.add, static_argnames="times")

    counter = Fast()
    counter.add(jnp.ones((1, 3)), times=4)
    assert counter.count[...].tolist() == [4, 4, 4]


def test_a_bad_option_is_named_and_jit_is_left_as_it_was():
    jit = jax.jit
    with pytest.raises(ValueError, match="numerics"):
        jaxshape.nnx.optimize(step, numerics="quick")
    assert jax.jit is jit


def test_plain_optimize_treats_a_model_as_jax_jit_does():
    def outcome(decorator, function):
        counter = Counter()
        try:
            result = decorator(function)(counter)
        except Exception as error:
            return type(error)
        return counter.count[...].tolist(), [leaf.tolist() for leaf in jax.tree.leaves(result)]

    outer = Counter()
    for function in (
        lambda counter: counter.add(jnp.ones((1, 3))),
        lambda counter: (counter.add(jnp.ones((1, 3))), counter),
        lambda counter: outer.add(jnp.ones((1, 3))),
    ):
        assert outcome(jaxshape.optimize, function) == outcome(jax.jit, function)
