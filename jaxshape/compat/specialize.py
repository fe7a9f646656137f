"""Runs a jaxpr that was traced with symbolic sizes at actual sizes, without its Python function.

Every primitive is bound again, so the shapes are checked again: a reshape of `f32[a, b]` to `(2, 3)` that
traced without complaint fails here, unless `a * b` is 6.
"""

import copy
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
from jax import export
from jax.core import ShapedArray
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from jaxshape import compat
from jaxshape.compat import sizes as compat_sizes
from jaxshape.compat.sources import located_at

Program = ClosedJaxpr | Jaxpr
Values = Mapping[str, Any]


def open_jaxpr(program: Any) -> Jaxpr:
    return program if isinstance(program, Jaxpr) else program.jaxpr


def interpret(program: Program, args: Sequence[Any], step: Callable[[JaxprEqn, list[Any]], Sequence[Any]]) -> list[Any]:
    """Runs `program` with `step(equation, operands)` in place of each equation."""
    jaxpr = open_jaxpr(program)
    env: dict[Any, Any] = dict(zip(jaxpr.constvars, getattr(program, "consts", ()), strict=True))
    env.update(zip(jaxpr.invars, args, strict=True))
    read = lambda atom: atom.val if isinstance(atom, Literal) else env[atom]
    for eqn in jaxpr.eqns:
        with located_at(eqn.source_info), eqn.ctx.manager:
            env.update(zip(eqn.outvars, step(eqn, [read(atom) for atom in eqn.invars]), strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def run_at(program: Program, values: Values, args: Sequence[Any]) -> list[Any]:
    """Runs `program` with `values` in place of its size variables."""
    return interpret(program, args, functools.partial(run_equation_at, values))


def run_equation_at(values: Values, eqn: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    name = eqn.primitive.name
    if name == "dim_as_value":
        return [compat.retyped(compat_sizes.evaluate_size(eqn.params["dim"], values), eqn.outvars[0].aval)]
    if name in _CUSTOM_DERIVATIVES and is_symbolic(eqn):
        return _CUSTOM_DERIVATIVES[name](eqn, values, operands)
    with compat.inside(eqn.primitive, eqn.params):
        params = {key: substitute(value, values) for key, value in eqn.params.items()}
    if name == "reshape" and math.prod(shape := jax.typeof(operands[0]).shape) != math.prod(params["new_sizes"]):
        raise TypeError(f"cannot reshape an array of shape {shape} into shape {params['new_sizes']}")
    return _bind(eqn, operands, params)


def _bind(eqn: JaxprEqn, operands: Sequence[Any], params: Mapping[str, Any]) -> list[Any]:
    results = compat.bind(eqn.primitive, operands, params)
    return list(results) if eqn.primitive.multiple_results else [results]


def substitute(item: Any, values: Values) -> Any:
    """A parameter of a primitive, with `values` in place of the size variables anywhere inside it."""
    if not is_symbolic(item):
        return item
    if export.is_symbolic_dim(item):
        return compat_sizes.evaluate_size(item, values)
    if isinstance(item, ShapedArray | jax.ShapeDtypeStruct):
        return item.update(shape=substitute(item.shape, values))
    if isinstance(item, ClosedJaxpr | Jaxpr):
        run = named_as(item, lambda *args: run_at(item, values, args))
        closed = jax.make_jaxpr(run)(*(substitute(var.aval, values) for var in open_jaxpr(item).invars))
        return closed if isinstance(item, ClosedJaxpr) else closed.jaxpr
    if isinstance(item, compat_sizes.HighLevelPrimitive):
        vars(changed := copy.copy(item)).update(substitute(vars(item), values))
        return changed
    if isinstance(item, dict):
        return {key: substitute(part, values) for key, part in item.items()}
    parts = [substitute(part, values) for part in item]
    return type(item)(*parts) if hasattr(item, "_fields") else type(item)(parts)


def is_symbolic(item: Any) -> bool:
    return next(symbolic_sizes(item), None) is not None


def symbolic_sizes(item: Any) -> Iterator[Any]:
    return filter(export.is_symbolic_dim, contents(item))


def contents(item: Any) -> Iterator[Any]:
    """All the equations, types, parameters and sizes in a program, an equation or a parameter."""
    pending = [item]
    while pending:
        yield (item := pending.pop())
        if isinstance(item, ShapedArray | jax.ShapeDtypeStruct):
            yield from item.shape
        elif isinstance(item, tuple | list):
            pending.extend(item)
        elif isinstance(item, dict):
            pending.extend(item.values())
        elif isinstance(item, compat_sizes.HighLevelPrimitive):
            pending.append(vars(item))
        elif isinstance(item, JaxprEqn):
            pending.extend(item.params.values())
            pending.extend(atom.aval for atom in (*item.invars, *item.outvars))
        elif isinstance(item, ClosedJaxpr | Jaxpr):
            pending.extend(open_jaxpr(item).eqns)
            pending.extend(var.aval for var in open_jaxpr(item).invars)


def headline(error: Exception) -> str:
    """The first line of an error. JAX follows the cause with paragraphs of advice on `jax.export`."""
    return next(iter(str(error).splitlines()), type(error).__name__).rstrip(".")


def named_as(program: Program, fun: Callable[..., Any]) -> Callable[..., Any]:
    """`fun`, renamed after the program, because rules know some of JAX's functions by their names."""
    fun.__name__ = fun.__qualname__ = open_jaxpr(program).debug_info.func_name
    return fun


# A custom derivative is Python code that JAX traces on demand, and it may close over symbolic sizes.
# So the derivative of the equation is traced symbolically too, and then run at the actual sizes.


def _with_custom_jvp(eqn: JaxprEqn, values: Values, operands: Sequence[Any]) -> list[Any]:
    call = jax.custom_jvp(_primal_of(eqn, values))

    def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]

        def jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
            return jax.jvp(_varying(eqn, primals, moving), [primals[i] for i in moving], tangents)

        avals = [atom.aval for atom in eqn.invars]
        types = avals, [avals[i].to_tangent_aval() for i in moving]
        return _trace_and_run(jvp, types, values, (primals, [tangents[i] for i in moving]))[0]

    call.defjvp(rule, symbolic_zeros=True)
    return call(*operands)


def _with_custom_vjp(eqn: JaxprEqn, values: Values, operands: Sequence[Any]) -> list[Any]:
    call = jax.custom_vjp(_primal_of(eqn, values))

    def forward(*primals: Any) -> Any:
        moving = [i for i, primal in enumerate(primals) if primal.perturbed]

        def vjp(*primals: Any) -> Any:
            return jax.vjp(_varying(eqn, primals, moving), *(primals[i] for i in moving))

        avals = [atom.aval for atom in eqn.invars]
        (results, pullback), (_, pullback_type) = _trace_and_run(
            vjp, avals, values, [primal.value for primal in primals]
        )
        return results, jax.tree_util.Partial(functools.partial(pull_back, moving, pullback_type), pullback)

    def pull_back(moving: list[int], pullback_type: Any, pullback: Any, cotangents: Sequence[Any]) -> Any:
        types = pullback_type, [var.aval.to_tangent_aval() for var in eqn.outvars]
        dense = [zero_from_primal(c) if isinstance(c, SymbolicZero) else c for c in cotangents]
        results, _ = _trace_and_run(lambda f, c: f(c), types, values, (pullback, dense))
        by_position = dict(zip(moving, results, strict=True))
        return tuple(by_position.get(i) for i in range(len(operands)))

    call.defvjp(forward, lambda backward, cotangents: backward(cotangents), symbolic_zeros=True)
    return call(*operands)


def _primal_of(eqn: JaxprEqn, values: Values) -> Callable[..., list[Any]]:
    body = eqn.params["call_jaxpr"]
    return named_as(body, lambda *args: run_at(body, values, args))


def _varying(eqn: JaxprEqn, operands: Sequence[Any], moving: Sequence[int]) -> Callable[..., list[Any]]:
    """The equation as a function of the operands at the positions `moving`."""

    def apply(*moved: Any) -> list[Any]:
        by_position = dict(zip(moving, moved, strict=True))
        return _bind(eqn, [by_position.get(i, x) for i, x in enumerate(operands)], eqn.params)

    return apply


def _trace_and_run(fun: Callable[..., Any], types: Any, values: Values, args: Any) -> tuple[Any, Any]:
    """The results of `fun` on `args`, traced for their symbolic `types`, and the types of those results."""
    program, result_types = jax.make_jaxpr(fun, return_shape=True)(*types)
    results = run_at(program, values, jax.tree.leaves(args))
    return jax.tree.unflatten(jax.tree.structure(result_types), results), result_types


_CUSTOM_DERIVATIVES = {"custom_jvp_call": _with_custom_jvp, "custom_vjp_call": _with_custom_vjp}
