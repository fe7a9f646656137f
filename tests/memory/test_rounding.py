"""A value that is compared with itself, or subtracted from itself, rounds alike however it is chunked."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import draw, report

import jaxshape
from jaxshape.compat.devices import default_machine
from jaxshape.ir.builder import from_jaxpr
from jaxshape.memory.recompute import _Recomputation
from jaxshape.memory.rounding import compared_with_themselves
from jaxshape.rewrite.context import Context
from jaxshape.rewrite.options import Options


def in_a_loop(s):
    best = s.max()
    return lax.fori_loop(0, 2, lambda i, count: count + (s == i * best).sum(), 0)


def shifted_before_a_loop(s):
    hits = 1.0 * (s - s.max(0) == 0)
    return lax.fori_loop(0, 2, lambda _, count: (hits * count).sum(0), jnp.ones(s.shape[1]))


# Each gives ones, as long as every maximum is found exactly once.
COUNTS = {
    "columns": lambda s: (s == s.max(0)).sum(0),
    "rows and columns": lambda s: jnp.append((s == s.max(0)).sum(0), (s - s.max(1)[:, None] == 0).sum(1)),
    "all": lambda s: (s >= s.max()).sum(),
    "shifted before a loop": shifted_before_a_loop,
}


@pytest.mark.parametrize("name", COUNTS)
def test_each_maximum_is_found_again(name):
    limit = "3MiB" if name == "columns" else "9MiB"  # in 3 MiB the product must be cut along both axes
    function = jaxshape.optimize(lambda q, d: COUNTS[name](q @ d.T), memory_limit=limit, strict=True)
    np.testing.assert_array_equal(function(*draw("f32[2001, 200]", "f32[1500, 200]")), 1)


def test_a_value_is_not_moved_into_a_loop_that_compares_it_with_its_maximum():
    with pytest.raises(ValueError, match="memory_limit"):
        report(lambda q, d: in_a_loop(q @ d.T), *draw("f32[512, 8]", "f32[512, 8]"), memory_limit="512KiB")


@pytest.mark.parametrize(("meet", "is_dropped"), [(jnp.equal, False), (jnp.add, True)])
def test_a_product_is_not_recomputed_to_be_compared_with_its_kept_maximum(meet, is_dropped):
    graph = from_jaxpr(jax.make_jaxpr(lambda x: meet(s := x @ x, s.max()))(*draw("f32[4, 4]")))
    context = Context(Options(), default_machine())
    dropped = _Recomputation(graph, dict.fromkeys(graph.nodes[:2], 0), 2, context).dropped
    assert (graph.nodes[0] in dropped) == is_dropped


def test_a_limit_below_the_workspace_of_a_product_is_not_met_by_the_smallest_form():
    function = lambda q, d: COUNTS["columns"](q @ d.T)
    rewrites = report(function, *draw("f32[2001, 200]", "f32[1500, 200]"), memory_limit="3MiB").rewrites
    assert sum(rewrite.rule == "chunk" for rewrite in rewrites) <= 3


@pytest.mark.parametrize(
    ("function", "is_compared"),
    [
        (jax.nn.softmax, True),
        (lambda s: s / s.max() == 1, True),
        (lambda s: 2 * s + -(2 * s.max(0)), True),
        (lambda s: s - s.T, True),
        (lambda s: s >= lax.top_k(s, 2)[0][:, -1:], True),
        (lambda s: s == lax.cond(s[0, 0] > 0, jnp.max, jnp.min, s), True),
        (lambda s: (s.max(0), s.min(1)), True),
        (lambda s: s / s.max(), False),
        (lambda s: s - s.mean(0), False),
        (lambda s: s + s.T, False),
        (lambda s: jnp.where(s > 0, s, 0), False),
    ],
)
def test_which_products_are_compared_with_themselves(function, is_compared):
    graph = from_jaxpr(jax.make_jaxpr(lambda x: function(x @ x))(*draw("f32[4, 4]")))
    found = compared_with_themselves(graph.nodes, graph.outputs)
    assert any(node.primitive is lax.dot_general_p for node in found) == is_compared
