"""Primitives that call a jaxpr, and that JAX's transformations treat as they would treat the jaxpr itself."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax._src import checkify, core
from jax._src.interpreters import ad, mlir
from jax._src.util import split_list, subs_list
from jax.experimental.key_reuse import _core as key_reuse

from jaxshape.ir import compat
from jaxshape.ir.compat import ClosedJaxpr, Primitive
from jaxshape.ir.compat_call_rules import register_call_rules, with_zeros
from jaxshape.ir.compat_devices import Machine, default_machine, device_count, layout_in_module
from jaxshape.ir.compat_interpreters import teach_interpreters
from jaxshape.ir.properties import with_types_of

_call_rules: Any = importlib.import_module("jax._src.lax.eval_jaxpr")
_HAS_CALL_RULES = compat.VERSION >= (0, 11)


class Split(NamedTuple):
    """A linearized call. `forward` gives the results and then `saved` residuals; `linear` takes residuals first."""

    forward: ClosedJaxpr
    linear: ClosedJaxpr
    saved: int
    sources: Sequence[int | None]  # for each residual: its place among the operands, or None if it is saved


class CallPrimitive(Primitive):
    """Binds as `call.bind(*operands, call_jaxpr=closed_jaxpr, **params)`."""

    multiple_results = True
    skip_canonicalization = True

    def __init__(self, name: str) -> None:
        super().__init__(name)
        _register_transformations(self)
        self.def_body(lambda machine, call_jaxpr, **params: call_jaxpr)
        self.def_split(lambda split, **params: split)

    def __reduce__(self) -> str:
        """Pickles by its name in this module: JAX has no rules for a copy."""
        return f"{self.name}_p"

    def def_body(self, body: Callable[..., ClosedJaxpr]) -> None:
        """`body(machine, call_jaxpr, **params)` gives the jaxpr that runs in place of the call."""
        self.def_impl(functools.partial(_run, body))
        _register_lowering(self, functools.partial(_lower, body), cacheable=False)

    def def_split(self, adjust: Callable[..., Split]) -> None:
        """`adjust(split, constants, **params)` may move work between the two halves of a reverse-mode derivative."""
        ad.primitive_linearizations[self] = functools.partial(_linearize, self, adjust)

    def bind_with_trace(self, trace: Any, args: Any, avals: Any, params: Any, /) -> Any:
        if type(trace).__module__.startswith(("jax._src.", "jaxshape.")):
            return super().bind_with_trace(trace, args, avals, params)
        with core.set_current_trace(trace):  # another library's interpreter has no rule for this call
            return core.jaxpr_as_fun(params["call_jaxpr"])(*args)


def _register_lowering(primitive: Primitive, lower: Callable[..., Any], **settings: Any) -> None:
    if "shard_map_collective_rule" in mlir.register_lowering.__code__.co_varnames:
        settings["shard_map_collective_rule"] = lambda *_, **__: None
    mlir.register_lowering(primitive, lower, **settings)


_tie_p = Primitive("tie")
_tie_p.def_abstract_eval(lambda value, *_: value)
_register_lowering(_tie_p, lambda _, value, *__: [value])


def tied(value: Any, *arguments: Any) -> Any:
    """`value`, for which `jax.jit` keeps these arguments, with their devices and donations. XLA sees nothing of it.

    `keep_unused` does that too, but since 0.11 a cache of JAX then holds on to the program after its function is gone.
    """
    return _tie_p.bind(value, *jax.tree.leaves(arguments))


def _run(body: Callable[..., ClosedJaxpr], *operands: Any, **params: Any) -> list[Any]:
    return core.jaxpr_as_fun(body(default_machine(), **params))(*operands)


def _lower(body: Callable[..., ClosedJaxpr], ctx: Any, *operands: Any, **params: Any) -> Any:
    """Emits the body in place, so that a body left as it is gives the very module that `jax.jit` gives."""
    module = ctx.module_context
    devices = device_count(module.axis_context)
    layout = layout_in_module(operands, ctx.avals_out) if devices > 1 else None
    closed = body(Machine(tuple(ctx.platforms or module.platforms), devices, layout), **params)
    jaxpr = closed.jaxpr
    constants = [
        mlir._ir_constant(value, const_lowering=ctx.const_lowering, aval=variable.aval)
        for value, variable in zip(closed.consts, jaxpr.constvars, strict=True)
    ]
    # Rules may bring in an operation, such as `argmin`, that JAX lowers by tracing more code.
    with contextlib.nullcontext() if closed is params["call_jaxpr"] else with_types_of(closed):
        results, tokens = mlir.jaxpr_subcomp(
            module,
            jaxpr,
            ctx.name_stack,
            ctx.tokens_in,
            constants,
            *operands,
            dim_var_values=ctx.dim_var_values,
            const_lowering=ctx.const_lowering,
            outer_traceback=ctx.traceback,
        )
    ctx.set_tokens_out(tokens)
    return results


def _register_transformations(call: CallPrimitive) -> None:
    key_reuse.key_reuse_signatures[call] = key_reuse.dynamic_key_reuse_signature(
        lambda eqn: key_reuse.jaxpr_type_signature(eqn.params["call_jaxpr"].jaxpr)
    )
    if _HAS_CALL_RULES:
        _call_rules.register_call_primitive_rules(call)
        checkify.error_checks[call] = lambda *args, call_jaxpr, **_: checkify.error_checks[_call_rules.eval_jaxpr_p](
            *args, call_jaxpr=call_jaxpr
        )
    else:
        register_call_rules(call)


def _linearize(
    call: CallPrimitive,
    adjust: Callable[..., Split],
    is_vjp: bool,
    present: Sequence[bool],
    *primals: Any,
    call_jaxpr: ClosedJaxpr,
    **params: Any,
) -> Any:
    layout: Any
    forward, layout, present_out, sources, linear = ad.linearize_jaxpr(call_jaxpr, present, is_vjp=is_vjp)
    if _HAS_CALL_RULES:
        _, plain, structured = layout.unpack()
        if len(structured):
            return _call_rules.eval_jaxpr_linearize(call, is_vjp, present, *primals, call_jaxpr=call_jaxpr, **params)
    split = Split(forward, linear, len(plain) if _HAS_CALL_RULES else layout, sources)
    operands = [*call_jaxpr.consts, *primals]
    if is_vjp:
        split = adjust(split, constants=call_jaxpr.consts, **params)
    results, saved = split_list(call.bind(*primals, call_jaxpr=split.forward, **params), [len(present_out)])
    residuals = subs_list(split.sources, operands, saved)

    def push_forward(residuals: Any, *tangents: Any) -> list[Any]:
        tangents = tangents[len(tangents) - len(present) :]  # newer versions put empty structured residuals first
        nonzero = [ad.instantiate_zeros(x) for x, there in zip(tangents, present, strict=True) if there]
        results = call.bind(*residuals, *nonzero, call_jaxpr=split.linear, **params)
        return with_zeros(results, present_out, call_jaxpr)

    if _HAS_CALL_RULES:
        return results, present_out, residuals, structured.update([]).unflatten(), push_forward
    return results, present_out, residuals, push_forward


optimized_p = CallPrimitive("optimized")
keep_p = CallPrimitive("keep")
teach_interpreters([optimized_p, keep_p])
