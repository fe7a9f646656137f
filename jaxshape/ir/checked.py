"""The operations that a checked rewrite leaves in a graph. `rewrite/checks.py` puts them there."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core.primitives import closed_call_p
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import batching

from jaxshape import compat
from jaxshape.compat import ClosedJaxpr, Primitive
from jaxshape.compat.jaxprs import with_types_of
from jaxshape.compat.lowering import lower_in_place, register_lowering
from jaxshape.ir.composites import COMPOSITES, expansion
from jaxshape.ir.indexing import declare
from jaxshape.ir.properties import BODIES

_COPIED = 1 << 14  # elements, up to which a copy of the fast value costs less than a loop


@dataclass(frozen=True, eq=False)
class Fallback:
    """A region of the program as it was written.

    Unlike a loop's body, it is neither rewritten nor counted in estimates.
    """

    jaxpr: ClosedJaxpr
    is_chunked: bool = False

    def __repr__(self) -> str:
        return f"<{len(self.jaxpr.eqns)} operations as written>"


# `checked(passed, fast, *operands, fallback=)` is `fast` if the test has passed, and otherwise `fallback(*operands)`.
checked_p = Primitive("checked")
checked_p.def_abstract_eval(lambda passed, fast, *operands, fallback: fast)

# `provided(value, condition)` is `value`. It hands a rule's own test to the check, which then removes it.
provided_p = Primitive("provided")
provided_p.def_abstract_eval(lambda value, condition: value)

declare((checked_p, provided_p), lambda node: ())  # they are pure, and no index passes through them


def without_checks(jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    """The jaxpr with a `cond` for each check, for an interpreter that knows only JAX's operations."""
    equations = list(map(_as_cond, jaxpr.eqns))
    is_same = all(map(operator.is_, equations, jaxpr.eqns))
    return jaxpr if is_same else jaxpr.replace(jaxpr=jaxpr.jaxpr.replace(eqns=equations))


def _as_cond(eqn: Any) -> Any:
    if eqn.primitive is checked_p:
        written = without_checks(eqn.params["fallback"].jaxpr)
        choose = lambda passed, fast, *xs: lax.cond(passed, lambda: [fast], lambda: compat.call_jaxpr(written, *xs))
        with with_types_of(written):
            body, _ = compat.trace(choose, [x.aval for x in eqn.invars])
        return eqn.replace(primitive=closed_call_p, params={"call_jaxpr": body})
    if eqn.primitive in COMPOSITES:
        body = expansion(eqn.primitive, [x.aval for x in eqn.invars], eqn.params)
        return eqn.replace(primitive=closed_call_p, params={"call_jaxpr": body})
    names = BODIES.get(eqn.primitive.name, ()) if compat.takes_closed_bodies(eqn.primitive) else ()
    bodies = {name: jax.tree.map(without_checks, eqn.params[name]) for name in names}
    is_same = all(body == eqn.params[name] for name, body in bodies.items())
    return eqn if is_same else eqn.replace(params=eqn.params | bodies)


@checked_p.def_impl
def _run(passed: Any, fast: Any, *operands: Any, fallback: Fallback) -> Any:
    with with_types_of(fallback.jaxpr):
        return fast if passed else compat.call_jaxpr(fallback.jaxpr, *operands)[0]


def _lower(ctx: Any, passed: Any, fast: Any, *operands: Any, fallback: Fallback) -> Any:
    """A conditional, which copies what it hands on. So a large value is kept in place by a loop of no trip or one.

    The conditional inside that loop keeps XLA from hoisting the fallback.
    """

    def choose(passed: Any, otherwise: Callable[[], Any]) -> Any:
        index = stablehlo.convert(ir.RankedTensorType.get((), ir.IntegerType.get_signless(32)), passed)
        case = stablehlo.CaseOp([fast.type], index, num_branches=2)
        with ir.InsertionPoint(case.regions[0].blocks.append()), with_types_of(fallback.jaxpr):
            stablehlo.return_(lower_in_place(ctx, fallback.jaxpr, operands, is_rewritten=False))
        with ir.InsertionPoint(case.regions[1].blocks.append()):
            stablehlo.return_([otherwise()])
        return case.results

    if not fast.type.has_static_shape or math.prod(fast.type.shape) <= _COPIED:
        return choose(passed, lambda: fast)
    types = [passed.type, fast.type]
    loop = stablehlo.WhileOp(types, [passed, fast])
    with ir.InsertionPoint(test := loop.regions[0].blocks.append(*types)):
        stablehlo.return_([stablehlo.not_(test.arguments[0])])
    with ir.InsertionPoint(body := loop.regions[1].blocks.append(*types)):
        is_done = body.arguments[0]
        unused = lambda: stablehlo.convert(fast.type, _filled(is_done, fast.type.shape))
        stablehlo.return_([stablehlo.not_(is_done), *choose(is_done, unused)])
    return loop.results[1:]


def _filled(scalar: Any, shape: Sequence[int]) -> Any:
    return stablehlo.broadcast_in_dim(ir.RankedTensorType.get(shape, scalar.type.element_type), scalar, [])


def _batch(data: Any, values: Any, axes: Any, *, fallback: Fallback) -> tuple[Any, int]:
    """The rule for `vmap`, which keeps one test for the whole batch. A batched `cond` would always run the fallback."""
    passed, fast, *operands = values
    fast = jnp.broadcast_to(fast, (data.size, *fast.shape)) if axes[1] is None else jnp.moveaxis(fast, axes[1], 0)
    each = jax.vmap(lambda *xs: compat.call_jaxpr(fallback.jaxpr, *xs), tuple(axes[2:]), axis_size=data.size)
    with jax.core.eval_context():
        jaxpr, _ = compat.trace(each, list(map(jax.typeof, operands)))
    return checked_p.bind(jnp.all(passed), fast, *operands, fallback=Fallback(jaxpr)), 0


register_lowering(checked_p, _lower, cacheable=False)
batching.fancy_primitive_batchers[checked_p] = _batch
