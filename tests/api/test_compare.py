import jax
import jax.numpy as jnp
import pytest

import jaxshape
import jaxshape.api.compare


@pytest.fixture(autouse=True)
def short_timing(monkeypatch):
    monkeypatch.setattr(jaxshape.api.compare, "_TIMING_SECONDS", 0)


def chain(a, b, v):
    return a @ b @ v


def test_it_measures_both_versions():
    a, v = jnp.ones((512, 512)), jnp.ones(512)
    comparison = jaxshape.compare(chain, a, a, v=v)
    assert comparison.speedup == comparison.before.seconds.value / comparison.after.seconds.value
    assert comparison.max_error < 1e-6 and comparison.after.compile_seconds > 0
    assert comparison.before.peak_bytes >= a.nbytes > comparison.after.peak_bytes
    assert str(comparison).startswith("chain: ") and "peak memory" in str(comparison)


def test_an_optimized_function_brings_its_options_and_donates_nothing():
    x = jnp.arange(4.0)
    power = jaxshape.optimize(lambda x, n: x**n if n > 1 else x, static_argnums=1, donate_argnums=0)
    assert jaxshape.compare(power, x, 2).max_error == 0
    assert x.tolist() == [0, 1, 2, 3]


def test_it_refuses_arguments_without_values():
    with pytest.raises(TypeError, match="use explain"):
        jaxshape.compare(jnp.sin, jax.ShapeDtypeStruct((3,), jnp.float32))
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda x: jaxshape.compare(jnp.sin, x))(1.0)


def test_optimized_functions_inside_run_as_written_in_the_baseline():
    a, v = jnp.ones((512, 512)), jnp.ones(512)
    inner = jaxshape.optimize(chain)
    comparison = jaxshape.compare(lambda a, v: inner(a, a, v), a, v)
    assert comparison.before.peak_bytes >= a.nbytes > comparison.after.peak_bytes
    assert inner.lower(a, a, v).compile().memory_analysis().temp_size_in_bytes < a.nbytes


def test_a_jitted_function_or_method_brings_its_static_and_donated_arguments():
    class Model:
        def power(self, x, n):
            return x**n if n > 1 else x

        jitted = jax.jit(power, static_argnames=("self", "n"), donate_argnums=1)

    x = jnp.arange(4.0)
    assert jaxshape.compare(Model().jitted, x, 2).max_error == 0
    assert jaxshape.plan(Model.jitted, Model(), x, n=2).peak_bytes == 0
    assert x.tolist() == [0, 1, 2, 3]
