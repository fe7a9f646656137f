"""Runs a program for its time alone: on made-up arguments, without its effects, and sure to end."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import jit, lax

from jaxshape.ir import compat
from jaxshape.ir.builder import body_graph
from jaxshape.ir.compat_loops import scan_layout, solver_operands, split_while_inputs
from jaxshape.ir.export import bind, interpret
from jaxshape.ir.graph import Node, result_p
from jaxshape.ir.properties import bodies
from jaxshape.measure.call import Call

WHILE_TRIPS = 4  # on made-up data, the loop's own condition might never be met
_HARMLESS = {"optimization_barrier", "copy", "rng_uniform", "create_token", "after_all"}
_ON_REFS = {"new_ref", "empty_ref", "free_ref", "freeze", "get", "swap", "addupdate"}  # the refs are copies
_CALLED = {"jit": "jaxpr", "remat2": "jaxpr", "keep": "call_jaxpr", "optimized": "call_jaxpr"}


def made_up_arguments(avals: Sequence[Any], device: Any) -> list[Any]:
    rng = np.random.default_rng(0)

    def made_up(shape: tuple[int, ...], dtype: Any) -> Any:
        if jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
            return jnp.zeros(shape, dtype)
        if jnp.issubdtype(dtype, jnp.integer):
            return rng.integers(0, min(jnp.iinfo(dtype).max, 1024), shape, np.int16).astype(dtype)
        values = rng.standard_normal(shape, np.float32)
        return np.asarray(values > 0 if dtype == np.bool_ else values, dtype)

    return [jax.device_put(made_up(aval.shape, aval.dtype), device) for aval in avals]


def timer(jaxpr: Any, arguments: Sequence[Any]) -> Callable[[], float]:
    """Compiles the rehearsal, and returns a function that runs it once and gives the seconds."""
    is_ref = [not compat.is_array(node.aval) for node in body_graph(jaxpr).inputs]

    def rehearsal(*arguments: Any) -> list[Any]:
        inputs = [jax.new_ref(x) if ref else x for x, ref in zip(arguments, is_ref, strict=True)]
        return [*_rehearse(jaxpr, inputs), *(x[...] for x, ref in zip(inputs, is_ref, strict=True) if ref)]

    call = Call(jit(rehearsal), tuple(arguments))  # compiled ahead of time, it would refuse the layout of an `int4`
    call.seconds()
    return call.seconds


def _rehearse(jaxpr: Any, inputs: Sequence[Any]) -> list[Any]:
    graph = body_graph(jaxpr)
    values = interpret(graph.nodes, dict(zip(graph.inputs, inputs, strict=True)), _apply)
    return [values[node] for node in graph.outputs]


def _apply(node: Node, operands: Sequence[Any]) -> Any:
    primitive, params = node.operation
    name = primitive.name
    if name == "while":
        _, consts, carry = split_while_inputs(params, operands)
        return lax.fori_loop(0, WHILE_TRIPS, lambda _, x: _rehearse(params["body_jaxpr"], [*consts, *x]), carry)
    if name == "scan":
        return _scan(params, operands)
    if name == "cond":
        branches = [lambda *xs, branch=branch: _rehearse(branch, xs) for branch in params["branches"]]
        return lax.switch(operands[0], branches, *operands[1:])
    if name == "custom_linear_solve":
        return _rehearse(params["jaxprs"].solve, solver_operands(params, operands))
    if name in _CALLED:
        return _rehearse(params[_CALLED[name]], operands)
    if name == "shard_map":
        return _on_one_shard(node, operands)
    if name == "pvary":
        return list(operands) if node.has_results else operands[0]
    if primitive is result_p or name in _HARMLESS or name in _ON_REFS or (node.is_pure and not _has_loop(params)):
        return _bind_locally(node, operands)
    return _stand_in(node, operands)


def _has_loop(params: Any) -> bool:
    equations = (equation for body in bodies(params) for equation in body.eqns)
    return any(equation.primitive is lax.while_p or _has_loop(equation.params) for equation in equations)


def _bind_locally(node: Node, operands: Sequence[Any]) -> Any:
    """A rehearsal runs on one device, so that no other process has to join in."""
    if not operands and "value" in node.params:
        return node.value if node.ndim or not isinstance(node.dtype, np.dtype) else np.asarray(node.value, node.dtype)
    if node.primitive is result_p:
        return bind(node, operands)
    primitive, params = node.operation
    placed = {name: None for name in ("sharding", "out_sharding") if name in params}
    return compat.bind(primitive, operands, {**params, **placed})


def _scan(params: Any, operands: Sequence[Any]) -> list[Any]:
    layout = scan_layout(params)
    consts, carry, xs = layout.split_inputs(operands)
    body = lambda carry, x: layout.split_outputs(_rehearse(params["jaxpr"], [*consts, *carry, *x]))
    carry, ys = lax.scan(body, carry, xs, params["length"], params["reverse"], params["unroll"])
    return [*carry, *ys]


def _on_one_shard(node: Node, operands: Sequence[Any]) -> list[Any]:
    body = node.operation[1]["jaxpr"]
    corner = lambda x, like: x if x.shape == like.shape else lax.slice(x, [0] * x.ndim, like.shape)
    results = _rehearse(body, [*map(corner, operands, body_graph(body).inputs)])
    return [jnp.resize(x, aval.shape) for x, aval in zip(results, node.avals, strict=True)]


def _stand_in(node: Node, operands: Sequence[Any]) -> Any:
    """For a callback, a print, a collective or an unknown primitive: its operands are computed, and no more."""
    arrays = [x for x in operands if compat.is_array(jax.typeof(x))]
    lax.dce_sink(arrays, prevent_mlir_dce=True)

    def result(aval: Any) -> Any:
        if not compat.is_array(aval):
            return lax.create_token()
        alike = (x for x in arrays if (x.shape, x.dtype) == (aval.shape, aval.dtype))
        return lax.optimization_barrier(next(alike, jnp.zeros(aval.shape, aval.dtype)))

    results = [result(aval) for aval in node.avals]
    return results if node.has_results else results[0]
