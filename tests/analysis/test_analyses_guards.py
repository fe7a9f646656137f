"""Deep in a graph, an analysis is asked about every ancestor. So its guards must hold for a node of any kind."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxshape.analysis.cached import analysis
from jaxshape.ir.builder import from_jaxpr
from jaxshape.rewrite.schedule import builtin_rules


def _analyses():
    builtin_rules()
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("jaxshape.")]
    found = {x for module in modules for x in vars(module).values() if type(x) is type(analysis)}
    return sorted((x for x in found if x.__code__ is analysis(len).__code__), key=_name)


def _name(function):
    return f"{function.__module__}.{function.__name__}"


def _awkward(x, unsized, key):
    keys, reference = jax.random.split(key, (2, 2)), jax.new_ref(x)
    reference[0] += 1
    stored = [np.zeros(shape, dtype) for shape in [(0, 2), (2,), (2, 2)] for dtype in ("float32", "int32", "complex64")]
    arrays = [x, x[0], x[0, 0], unsized, unsized[1:], *map(jnp.asarray, stored)]
    narrow = [x.astype(dtype) for dtype in ("int4", "float8_e4m3fn", "bfloat16", "bool")]
    return (
        lax.optimization_barrier((x, lax.create_token()))[0],
        jax.random.key_data(lax.select(x[:2, :2] > 0, keys, keys.T)),
        reference[...],
        lax.top_k(x, 2),
        lax.scan(lambda total, row: (total + row, total), x[0], x),
        lax.cond(x[0, 0] > 0, jnp.sin, jnp.cos, x),
        jnp.tri(unsized.shape[0]) @ unsized,
        lax.iota("int32", unsized.shape[0])[::-1] * 2,
        [(jnp.where(a == a.T[..., None].sum(), a * a, -a)[None], a.sum()) for a in arrays],
        [(a.T, a == a, jnp.zeros_like(a)) for a in narrow],
    )


@pytest.mark.parametrize("ask", _analyses(), ids=_name)
def test_an_analysis_answers_for_every_node(ask):
    plans_memory = ask.__module__.startswith(("jaxshape.memory", "jaxshape.analysis.nbytes"))
    sizes = "4, 4" if plans_memory else "n, n"  # a plan belongs to one set of shapes
    unsized = jax.ShapeDtypeStruct(jax.export.symbolic_shape(sizes), "float32")
    graph = from_jaxpr(jax.make_jaxpr(_awkward)(np.ones((3, 3), "float32"), unsized, jax.random.key(0)))
    for node in (*graph.inputs, *graph.nodes):
        ask(node)
    assert all(ask.__wrapped__ in node.facts for node in graph.nodes)
