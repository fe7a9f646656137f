"""Small changes to a jaxpr that keep its types. They turn what a rule matches into what it nearly matches."""

import numpy as np
from jax import lax
from jax.extend.core import Literal

from jaxshape import compat

_ALIKE = [
    [lax.add_p, lax.sub_p, lax.mul_p, lax.max_p, lax.min_p],
    [lax.lt_p, lax.le_p, lax.gt_p, lax.ge_p, lax.eq_p, lax.ne_p],
    [lax.neg_p, lax.abs_p, lax.sign_p, lax.square_p],
    [lax.sin_p, lax.cos_p, lax.tanh_p],
    [lax.and_p, lax.or_p, lax.xor_p],
    [lax.reduce_max_p, lax.reduce_min_p, lax.reduce_sum_p],
    [lax.cumsum_p, lax.cummax_p, lax.cummin_p],
    [lax.argmax_p, lax.argmin_p],
]
_BROADCASTING = {*_ALIKE[0], *_ALIKE[1], *_ALIKE[4], lax.div_p}
_FLAGS = ("reverse", "lower", "transpose_a", "conjugate_a", "unit_diagonal", "left_side")
_AXES = ("axes", "dimensions", "permutation", "broadcast_dimensions", "axis", "dimension")
_BODIES = {"scan": "jaxpr", "remat2": "jaxpr"}  # a changed `while` may never end, and the name of a `jit` is a promise


def _choice(rng, options):
    return options[rng.integers(len(options))]


def _other_primitive(rng, eqn, earlier):
    alike = next((group for group in _ALIKE if eqn.primitive in group), None)
    params = {name: value for name, value in eqn.params.items() if name != "out_dtype"}  # only `mul` takes it
    return alike and eqn.replace(primitive=_choice(rng, [x for x in alike if x is not eqn.primitive]), params=params)


def _other_order(rng, eqn, earlier):
    first = rng.integers(max(len(eqn.invars) - 1, 1))
    return eqn.replace(invars=[*eqn.invars[:first], *eqn.invars[first : first + 2][::-1], *eqn.invars[first + 2 :]])


def _other_operand(rng, eqn, earlier):
    operands, at = list(eqn.invars), rng.integers(len(eqn.invars))
    old = operands[at]
    if type(old) is Literal and isinstance(old.aval.dtype, np.dtype):
        value = np.asarray(old.val).item()
        new = np.asarray(_choice(rng, [value + 1, value - 1, -value, 0, 1, 2])).astype(old.aval.dtype)
        operands[at] = Literal(new, old.aval)
    else:
        operands[at] = _choice(rng, [old, *(x for x in earlier if x.aval == old.aval and x is not old)][-6:])
    return eqn.replace(invars=operands)


def _other_parameter(rng, eqn, earlier):
    params, rank = dict(eqn.params), max(x.aval.ndim for x in (*eqn.invars, *eqn.outvars))
    name = _choice(rng, [x for x in params if x in (*_FLAGS, *_AXES, "start_indices", "padding_config")] or [None])
    if name in _FLAGS:
        params[name] = not params[name]
    elif name == "start_indices":
        shifts = rng.integers(-1, 2, rank)
        params |= {key: tuple((params[key] + shifts).tolist()) for key in (name, "limit_indices")}
    elif name == "padding_config":
        params[name] = tuple((low + 1, high - 1, gap) for low, high, gap in params[name])
    elif name and params[name] is not None:
        axes = rng.permutation(rank)[: np.size(params[name])].tolist()
        params[name] = axes[0] if type(params[name]) is int else tuple(axes if name == "permutation" else sorted(axes))
    return eqn.replace(params=params)


def _with_unit_operand(rng, eqn):
    """The equation, and before it a slice of one operand that leaves it to broadcast some axes."""
    operands, at = list(eqn.invars), rng.integers(2)
    whole, share = operands[at].aval, _choice(rng, [0.5, 1])
    shape = tuple(min(size, 1) if rng.random() < share else size for size in whole.shape)
    if shape == whole.shape or operands[1 - at].aval.shape != whole.shape:
        return [eqn]
    params = {"start_indices": (0,) * whole.ndim, "limit_indices": shape, "strides": None}
    part, operands[at] = operands[at], compat.Var(whole.update(shape=shape))
    cut = eqn.replace(primitive=lax.slice_p, invars=[part], outvars=[operands[at]], params=params)
    return [cut, eqn.replace(invars=operands)]


def _is_sound(old, new):
    if not new or (new.primitive, new.invars, new.params) == (old.primitive, old.invars, old.params):
        return False
    types = [x.aval for x in new.invars]
    if new.primitive not in _ALIKE[0] and types != [x.aval for x in old.invars]:
        return False
    try:
        results, _ = new.primitive.abstract_eval(*types, **new.params)
    except (TypeError, ValueError, IndexError):
        return False
    return list(results if new.primitive.multiple_results else [results]) == [x.aval for x in old.outvars]


def _changed(rng, jaxpr):
    """Of an open jaxpr. The same one if the tries find no change."""
    for at in rng.integers(len(jaxpr.eqns), size=12) if jaxpr.eqns else ():
        old = jaxpr.eqns[at]
        if (key := _BODIES.get(old.primitive.name)) and rng.random() < 0.8:
            new = old.replace(params={**old.params, key: mutated(rng, old.params[key])})
        elif not old.invars or old.primitive.name == "while" or old.params.get("unique_indices"):
            continue
        elif old.primitive in _BROADCASTING and rng.random() < 0.3 and len(pair := _with_unit_operand(rng, old)) > 1:
            return jaxpr.replace(eqns=[*jaxpr.eqns[:at], *pair, *jaxpr.eqns[at + 1 :]])
        else:
            earlier = [*jaxpr.invars, *(x for eqn in jaxpr.eqns[:at] for x in eqn.outvars if type(x) is compat.Var)]
            new = _choice(rng, [_other_primitive, _other_order, _other_operand, _other_parameter])(rng, old, earlier)
        if _is_sound(old, new):
            return jaxpr.replace(eqns=[*jaxpr.eqns[:at], new, *jaxpr.eqns[at + 1 :]])
    return jaxpr


def mutated(rng, jaxpr):
    is_wrapped = getattr(jaxpr, "jaxpr", jaxpr) is not jaxpr
    return jaxpr.replace(jaxpr=_changed(rng, jaxpr.jaxpr)) if is_wrapped else _changed(rng, jaxpr)


def with_inner_value(rng, closed):
    """A function that also returns one of its intermediate values, which a rule may take for private."""
    values = [
        x for eqn in closed.eqns for x in eqn.outvars if type(x) is compat.Var and isinstance(x.aval.dtype, np.dtype)
    ]
    jaxpr = closed.jaxpr
    constants = dict(zip(jaxpr.constvars, closed.consts, strict=True))
    return compat.new_jaxpr(
        constants, jaxpr.invars, [*jaxpr.outvars, *values[rng.integers(len(values) + 1) :][:1]], jaxpr.eqns, "mutated"
    )
