"""Wraps a function in a call that is rewritten late: when it is lowered, after `vmap` and `grad` are done."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar, cast

import jax

from jaxshape import compat, pipeline
from jaxshape.api.options import is_switched_off, parse
from jaxshape.api.residuals import recut
from jaxshape.api.unwrap import remember
from jaxshape.compat.calls import CallPrimitive, keep_p, optimized_p
from jaxshape.compat.devices import Machine
from jaxshape.rewrite.fallback import fail_open, is_paused
from jaxshape.rewrite.options import Options
from jaxshape.rewrite.outcome import Outcome

Function = TypeVar("Function", bound=Callable[..., Any])

_NEEDS_JIT = ("check", "shapes", "buckets", "mode")
_OF_KEPT_CALLS = Options()

listeners: list[Callable[[Outcome], None]] = []  # are told of each program that is lowered


def _body(machine: Machine, call_jaxpr: compat.ClosedJaxpr, options: Options) -> compat.ClosedJaxpr:
    if is_paused.get() and options.memory_limit is None:
        return call_jaxpr
    outcome = pipeline.rewrite(call_jaxpr, replace(options, mode="fused"), machine)
    for listener in listeners:
        listener(outcome)
    return outcome.runnable


def _guard(attempt: Callable[[], Any], original: Callable[[], Any], options: Options = _OF_KEPT_CALLS, **_: Any) -> Any:
    return fail_open(options, attempt, original)


optimized_p.guard = keep_p.guard = _guard
optimized_p.def_body(_body)
optimized_p.def_split(recut)


def transform(fun: Function | None = None, /, **options: Any) -> Any:
    """The rewriting of `optimize` without the jit, to go inside another library's jit or a `shard_map`."""
    parsed, _ = parse(options, others=())
    for name in _NEEDS_JIT:
        if getattr(parsed, name) != getattr(Options(), name):
            raise ValueError(f"{name}= acts on calls with real arrays, which transform never sees. Use optimize.")
    if fun is None:
        return functools.partial(transform, **options)
    if is_switched_off():
        return fun
    return remember(rewritten_late(fun, parsed), fun, options)


def keep(fun: Function) -> Function:
    """Marks a function whose operations are left as written."""
    return _as_call(fun, keep_p)


def rewritten_late(fun: Function, options: Options) -> Function:
    return _as_call(fun, optimized_p, options=options)


def _as_call(fun: Function, call: CallPrimitive, **params: Any) -> Function:
    if not callable(fun):
        raise TypeError(f"Expected a callable value, got {fun!r}")

    @functools.wraps(fun, updated=())
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if compat.is_jit_disabled():
            return fun(*args, **kwargs)
        mistakes: list[Exception] = []

        def watched(*args: Any, **kwargs: Any) -> Any:
            try:
                return fun(*args, **kwargs)
            except Exception as error:
                mistakes.append(error)
                raise

        def staged() -> Callable[[], Any]:
            return original() if compat.is_seeking_nan() else _staged(watched, fun, args, kwargs, call, params)

        def original() -> Callable[[], Any]:
            if mistakes:  # the function has raised by itself, and is not traced again
                raise mistakes[0]
            result = fun(*args, **kwargs)
            return lambda: result

        return _guard(staged, original, **params)()

    if not hasattr(fun, "__name__"):
        wrapper.__name__ = wrapper.__qualname__ = compat.function_name(fun)
    return cast(Function, wrapper)


def _staged(
    fun: Callable[..., Any], like: Any, args: Any, kwargs: Any, call: CallPrimitive, params: dict[str, Any]
) -> Callable[[], Any]:
    """Traces `fun`, and returns a function that binds the call. JAX's errors speak of the function `like`."""
    arguments = [_Traced(argument) for argument in (*args, *kwargs.values())]
    outputs: list[_Traced] = []

    def flat(*tracers: Any) -> list[Any]:
        rest = iter(tracers)
        values = [argument.filled(rest) for argument in arguments]
        outputs.append(_Traced(fun(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))))
        return outputs[0].take()

    names = _leaf_names(arguments, [*_positional_names(like, len(args)), *kwargs])
    operands = [tracer for argument in arguments for tracer in argument.take()]
    jaxpr, captured = compat.trace(flat, [jax.typeof(x) for x in operands], like=like, names=names)
    return lambda: outputs[0].filled(iter(call.bind(*captured, *operands, call_jaxpr=jaxpr, **params)))


class _Traced:
    """A value with its tracers taken out. One that has none, such as a static argument, stays the same object."""

    def __init__(self, value: Any) -> None:
        found, tree = jax.tree.flatten_with_path(value)
        self._tree: Any = tree
        self._leaves = [leaf for _, leaf in found]
        self.paths = {place: path for place, (path, leaf) in enumerate(found) if isinstance(leaf, compat.Tracer)}
        self._value = None if self.paths else value

    def take(self) -> list[Any]:
        tracers = [self._leaves[place] for place in self.paths]
        self._leaves = [None if place in self.paths else leaf for place, leaf in enumerate(self._leaves)]
        return tracers

    def filled(self, tracers: Any) -> Any:
        if not self.paths:
            return self._value
        return self._tree.unflatten(next(tracers) if at in self.paths else x for at, x in enumerate(self._leaves))


def _positional_names(fun: Callable[..., Any], count: int) -> list[str]:
    named = compat.positional_parameters(fun)
    return [named[place] if place < len(named) else f"args[{place}]" for place in range(count)]


def _leaf_names(arguments: list[_Traced], names: list[str]) -> list[str]:
    pairs = zip(names, arguments, strict=True)
    return [name + jax.tree_util.keystr(path) for name, argument in pairs for path in argument.paths.values()]
