import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxshape.compat import loops as compat_loops


def _equation(fun, primitive, *args):
    return next(eqn for eqn in jax.make_jaxpr(fun)(*args).eqns if eqn.primitive is primitive)


def test_a_scan_can_be_bound_again_from_its_layout():
    def fun(w, start, xs):
        return lax.scan(lambda c, x: (c * w + x, (c, x * 2)), start, xs)

    args = jnp.float32(2), jnp.float32(1), jnp.arange(3.0)
    params = _equation(fun, lax.scan_p, *args).params
    layout = compat_loops.scan_layout(params)
    assert layout.split_inputs("wcx") == (["w"], ["c"], ["x"])
    assert layout.split_outputs("cyz") == (["c"], ["y", "z"])

    common = {name: params[name] for name in ("jaxpr", "length", "reverse", "unroll")}
    rebuilt = compat_loops.scan_layout_params(**layout._asdict(), num_xs=1, num_ys=2)
    results = lax.scan_p.bind(*args, **common, **rebuilt)
    for result, expected in zip(results, jax.tree.leaves(fun(*args)), strict=True):
        np.testing.assert_array_equal(result, expected)


def test_the_operands_of_a_while_divide_in_three():
    def fun(stop, step, start):
        return lax.while_loop(lambda c: c < stop, lambda c: c + step, start)

    params = _equation(fun, lax.while_p, 3.0, 1.0, 0.0).params
    assert compat_loops.split_while_inputs(params, "abc") == (["a"], ["b"], ["c"])


def test_only_a_platform_choice_has_platforms():
    choice = _equation(lambda x: lax.platform_dependent(x, cpu=jnp.sin, default=jnp.cos), lax.cond_p, 1.0)
    ordinary = _equation(lambda x: lax.cond(x > 0, jnp.sin, jnp.cos, x), lax.cond_p, 1.0)
    assert compat_loops.branch_platforms(choice.params) == (("cpu",), None)
    assert compat_loops.branch_platforms(ordinary.params) is None
