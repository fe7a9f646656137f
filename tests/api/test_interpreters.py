"""Other interpreters of jaxprs take an optimized function as they take a jitted one."""

import functools
import importlib
import sys

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import jet, pallas
from support import assert_close, draw, import_or_skip, lowered

import jaxshape
from jaxshape.system.imports import after_import

(X,) = draw("f32[8, 8]")
optimize = functools.partial(jaxshape.optimize, strict=True)


def _product(x):
    return jaxshape.keep(jnp.sin)(x) @ X * 2


def _kernel(fun, **options):
    def kernel(source, target):
        target[...] = fun(source[...])

    return pallas.pallas_call(kernel, out_shape=jax.ShapeDtypeStruct(X.shape, X.dtype), **options)


def _sparsify(fun):
    sparse = import_or_skip("jax.experimental.sparse")  # it needs SciPy, which JAX no longer brings
    return sparse.sparsify(fun)(sparse.BCOO.fromdense(X, nse=64))


INTERPRETERS = {
    "sparsify": _sparsify,
    "jet": lambda f: jet.jet(f, (X,), ((X, X),)),
    "sequential_vmap": lambda f: jax.vmap(jax.custom_batching.sequential_vmap(f))(X),
    "estimate_cost": lambda f: pallas.estimate_cost(f, X).flops,
}


@pytest.mark.parametrize("name", INTERPRETERS)
def test_the_result_is_that_of_jit(name):
    assert_close(INTERPRETERS[name](optimize(_product)), INTERPRETERS[name](jax.jit(lambda x: jnp.sin(x) @ X * 2)))


def test_a_kernel_can_call_an_optimized_function():
    assert_close(_kernel(optimize(jnp.exp), interpret=True)(X), jnp.exp(X))
    assert "tpu_custom_call" in lowered(jax.jit(_kernel(optimize(jnp.exp))), X, platform="tpu")


def test_numpyro_sees_which_results_depend_on_which_arguments():
    provenance = import_or_skip("numpyro.ops.provenance")
    fun = optimize(lambda a, b: (a + 1, b * 2))
    assert provenance.eval_provenance(lambda a, b: fun(a, b), a=X, b=X) == ({"a"}, {"b"})


def test_a_module_is_taught_whether_it_is_imported_before_or_after(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "imported_late.py").write_text("pi = 3")
    seen = []
    after_import(dict.fromkeys(["math", "imported_late"], lambda module: seen.append(round(module.pi, 2))))
    assert seen == [3.14]
    importlib.import_module("imported_late")
    assert seen == [3.14, 3]
