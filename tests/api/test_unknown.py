"""Unknown means untouched: no rule looks into an operation that has a parameter which rules do not know."""

import jax
import jax.numpy as jnp
import pytest
from generator import Program, all_pieces
from jax import lax
from support import equations

import jaxshape
from jaxshape import compat, pipeline
from jaxshape.compat.devices import default_machine
from jaxshape.ir.properties import has_ordinary_params
from jaxshape.rewrite.options import Options
from jaxshape.rewrite.schedule import builtin_rules

MATRIX, VECTOR = (jax.ShapeDtypeStruct(shape, "float32") for shape in ((256, 256), (256,)))


def _with_new_parameter(closed, name):
    change = lambda eqn: eqn.replace(params={**eqn.params, "novel": 1}) if eqn.primitive.name == name else eqn
    return closed.replace(jaxpr=closed.jaxpr.replace(eqns=list(map(change, closed.eqns))))


@pytest.mark.parametrize(
    ("name", "fun"),
    [
        ("dot_general", lambda a, v: a @ a @ v),
        ("jit", lambda a, v: jax.jit(jnp.matmul)(a, a) @ v),
        ("scan", lambda a, v: lax.scan(lambda a, _: (jnp.sin(a), a @ a @ v), a, length=4)[1]),
    ],
)
def test_a_new_parameter_keeps_rules_away(name, fun):
    rewrite = lambda jaxpr: pipeline.rewrite(jaxpr, Options(strict=True), default_machine()).runnable
    known = jax.make_jaxpr(fun)(MATRIX, VECTOR)
    assert rewrite(known) is not known
    unknown = _with_new_parameter(known, name)
    assert rewrite(unknown) is unknown


def test_the_parameters_of_this_version_are_known():
    """If this fails on a new JAX, teach the rules what the parameter means, and add it to `compat_params.py`."""
    pieces = all_pieces()
    programs = [Program(seed, ((piece, seed, True),)) for seed, piece in enumerate(pieces)]
    jaxprs = [jax.make_jaxpr(program)(*program.arguments()) for program in programs]
    jaxprs += [jax.make_jaxpr(rule.fires.function)(*rule.fires.arguments()) for rule in builtin_rules()]
    found = [eqn for jaxpr in jaxprs for eqn in equations(jaxpr)]
    assert len({eqn.primitive for eqn in found} & compat.pure_primitives()) > 50
    assert not {(x.primitive.name, *sorted(x.params)) for x in found if not has_ordinary_params(x.primitive, x.params)}


def test_a_constant_of_a_rare_type_lowers():
    def fun(a, v):
        scales = jnp.ones((256, 8), jnp.float8_e8m0fnu).T.reshape(-1)
        return a @ a @ v, scales, lax.scaled_dot(a[:4, :4], a[:4, :4])

    jaxshape.optimize(fun, strict=True).lower(MATRIX, VECTOR)


@pytest.mark.filterwarnings("error::jaxshape.OptimizationWarning")
def test_a_polynomial_is_elementwise_however_this_version_spells_it():
    fun, x = lambda x: jnp.polyval(jnp.array([2.0, -1.0, 3.0]), x).sum(), jnp.arange(5.0)
    assert jaxshape.optimize(fun, shapes=("n",), buckets="pow2")(x) == 65
