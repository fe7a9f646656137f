"""The rules for broadcasts, joins, reshapes, slices, pads and constants, where shapes decide what is legal."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export, lax
from jax.extend.core import jaxpr_as_fun
from support import assert_identical, assert_lowers_as_jit, draw, largest_value, primitives, report

from jaxshape.compat.specialize import run_at

a, b = export.symbolic_shape("a, b")


def after(fun, *shapes):
    return report(fun, *(jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes)).after


def test_a_broadcast_between_provably_equal_shapes_goes():
    fun = lambda x, y: jnp.broadcast_to(x[:, None], (y.shape[0], 3, 10))[:, 0]
    assert not after(fun, (a, 10), (a, 10)).eqns


def test_equal_rank_and_compatible_shapes_do_not_drop_a_broadcast():
    rewritten = after(lambda x, y: jnp.broadcast_to(x, y.shape), (1, 10), (b, 10))
    assert primitives(rewritten) == {"broadcast_in_dim": 1}
    (result,) = run_at(rewritten, {"b": 5}, draw("f32[1, 10]", "f32[5, 10]"))
    assert result.shape == (5, 10)


def test_a_broadcast_that_permutes_axes_is_not_the_identity():
    (x,) = draw("f32[3, 3]")
    fun = lambda x: lax.broadcast_in_dim(x, (2, 3, 3), (2, 1))[0]
    assert_identical(jax.jit(jaxpr_as_fun(report(fun, x).after))(x), [jax.jit(fun)(x)])


def test_elementwise_work_and_reductions_come_before_a_broadcast():
    fun = lambda x: jnp.exp(jnp.broadcast_to(x[:, None], (8, 1000)) * 2).T.max(0)
    assert largest_value(after(fun, (8,))) == 8


@pytest.mark.parametrize(
    "fun",
    [
        lambda x: jnp.cumsum(x, 1)[::-1],
        lambda x: jnp.einsum("bi,bj->bij", x, x).sum(2),
        lambda x: lax.conv(x[:, None], jnp.ones((1, 1, 9)), (1,), "SAME"),
        lambda x: lax.reshape(x, (256, 8, 64), (1, 0)),
    ],
)
def test_work_on_copies_is_done_once(fun):
    (x,), on_copies = draw("f32[256]"), lambda x: fun(jnp.broadcast_to(x, (512, 256)))
    rewritten = report(on_copies, x, numerics="fast").after
    assert all(eqn.outvars[0].aval.size <= 256**2 for eqn in rewritten.eqns[:-1])
    np.testing.assert_allclose(jaxpr_as_fun(rewritten)(x)[0], jax.jit(on_copies)(x), atol=1e-3)


def test_a_sum_of_copies_that_may_be_none_stays_a_sum():
    fun = lambda x, y: jnp.broadcast_to(x, (y.shape[0] - 1, 2)).sum(0)
    (result,) = run_at(after(fun, (2,), (a,)), {"a": 1}, [jnp.array([np.nan, np.inf]), jnp.ones(1)])
    assert result.tolist() == [0, 0]


@pytest.mark.parametrize("disable", [[], ["broadcasts"]])
def test_a_sum_of_more_copies_than_an_integer_counts(disable):
    fun = lambda x: lax.broadcast(x, (2**16, 2**16)).sum((0, 1))
    rewritten = report(fun, x := jnp.arange(3.0), disable=disable).after
    assert largest_value(rewritten) == 3
    assert_identical(jaxpr_as_fun(rewritten)(x), [x * 2.0**32])


def test_an_operand_without_elements_may_still_add_to_the_shape():
    join = lambda axis: lambda x, y: lax.concatenate([x, y], axis)
    assert after(join(1), (0, 2), (0, 4)).out_avals[0].shape == (0, 6)
    assert after(join(0), (0, 2), (0, 2)).out_avals[0].shape == (0, 2)
    assert not after(join(0), (0, 2), (a, 2)).eqns


def test_an_operand_that_may_be_empty_stays():
    assert primitives(after(lambda x, y: lax.concatenate([x, y], 0), (a - 1,), (a,))) == {"concatenate": 1}


def test_a_split_that_merges_with_an_earlier_one_keeps_its_own_piece():
    fun = lambda x: lax.split(lax.split(x, (0, 0, 0), 1)[2], (0, 0, 0), 1)[0]
    rewritten = after(fun, (a, 0))
    assert "split" not in primitives(rewritten) and rewritten.out_avals[0].shape == (a, 0)


def test_nested_joins_flatten():
    (eqn,) = after(lambda x, y: jnp.concatenate([jnp.concatenate([x, y]), jnp.concatenate([y, x])]), (a,), (b,)).eqns
    assert len(eqn.invars) == 4


@pytest.mark.parametrize(
    "fun",
    [
        lambda x, y: jnp.concatenate([x, y])[: x.shape[0]],
        lambda x, y: lax.slice_in_dim(jnp.concatenate([x, y]), x.shape[0], None),
        lambda x, y: x.reshape(-1)[None].reshape(x.shape).T.T,
        lambda x, y: jnp.pad(jnp.pad(x, 1), 1)[2:-2, 2:-2],
    ],
)
@pytest.mark.parametrize("rows", [(3, 5), (a, b)])
def test_moves_cancel(fun, rows):
    assert not after(fun, *((size, 2) for size in rows)).eqns


def test_a_slice_that_may_cross_a_join_stays():
    fun = lambda x, y: lax.slice_in_dim(jnp.concatenate([x, y]), 0, 2)
    assert "concatenate" in primitives(after(fun, (a,), (b,)))


@pytest.mark.parametrize(("shape", "middle"), [((a, b), (2, 3)), ((2, 3), (a, b))])
def test_a_reshape_that_may_fail_is_not_cancelled(shape, middle):
    assert primitives(after(lambda x, y: lax.reshape(lax.reshape(x, middle), shape), shape, (a, b))) == {"reshape": 2}


def test_a_product_is_reordered_for_an_unknown_size_only_if_that_is_never_worse():
    def shapes_made(*shapes):
        eqns = after(lambda x, y, z: x @ y @ z, *shapes).eqns
        return {eqn.outvars[0].aval.shape for eqn in eqns if eqn.primitive is lax.dot_general_p}

    assert shapes_made((a, a), (a, a), (a,)) == {(a,)}
    assert (a, 512) in shapes_made((a, 512), (512, 512), (512, b))


def test_tidying_alone_leaves_the_lowered_program_as_it_is():
    fun = lambda x: jnp.concatenate([x.T.T, x])[:3] * (jnp.arange(4.0) + 1)
    (x,) = draw("f32[3, 4]")
    assert report(fun, x).rewrites
    assert_lowers_as_jit(fun, x)
