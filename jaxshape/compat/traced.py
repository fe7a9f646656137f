"""What `jax.jit` would do around a traced function, for a runner that has to do it itself."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax

from jaxshape.compat import ClosedJaxpr, Tracer, expanded
from jaxshape.compat.devices import Layout, Machine, default_machine, placement_of
from jaxshape.compat.private import UnspecifiedValue


@dataclass(frozen=True)
class Boundary:
    """A traced function, with what `jax.jit` was told of its arguments and results.

    The lists about inputs follow those of the jaxpr: first the `captured` refs, then the flat arguments.
    """

    jaxpr: ClosedJaxpr
    captured: list[Any]
    names: list[str]
    donated: list[bool]
    in_shardings: list[Any]  # None where any will do
    out_shardings: list[Any]
    compiler_options: dict[str, Any]

    def machine(self, arguments: Sequence[Any]) -> Machine:
        """What a call with these flat arguments is lowered for."""
        pairs = zip(self.in_shardings, [*self.captured, *arguments], strict=True)
        ins, outs = [wanted or _placed(x) for wanted, x in pairs], self.out_shardings
        devices = max((x.num_devices for x in (*ins, *outs) if x), default=1)
        layout = Layout(tuple(map(placement_of, ins)), tuple(map(placement_of, outs)))
        is_known = any((*layout.arguments, *layout.results))
        return Machine(default_machine().platforms, devices, layout if is_known else None)


def _placed(argument: Any) -> Any:
    is_concrete = isinstance(argument, jax.Array) and not isinstance(argument, Tracer | jax.Ref)
    is_placed = isinstance(argument, jax.ShapeDtypeStruct) or (is_concrete and argument.committed)
    return argument.sharding if is_placed else None


def boundary(traced: Any) -> Boundary:
    params, jaxpr = traced._params, traced.jaxpr
    names = jaxpr.jaxpr.debug_info.safe_arg_names(len(jaxpr.in_avals))
    ins, outs = ([*map(_specified, params[side])] for side in ("in_shardings", "out_shardings"))
    options = dict(params["compiler_options_kvs"])
    return Boundary(
        expanded(jaxpr), list(traced._consts), list(names), list(params["donated_invars"]), ins, outs, options
    )


def _specified(sharding: Any) -> Any:
    return None if isinstance(sharding, UnspecifiedValue) else sharding


def flat_arguments(jitted: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The leaves that are not static, in the order of the inputs of `jitted.trace(*args, **kwargs).jaxpr`."""
    return jax.tree.leaves([tree for _, tree in arguments_by_owner(jitted, args, kwargs)])


def arguments_by_owner(jitted: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[tuple[int | str, Any]]:
    """The arguments that are not static, each with its position or keyword, in the order that JAX flattens them."""
    positions, names = jitted._jit_info.static_argnums, jitted._jit_info.static_argnames
    dynamic = [(at, x) for at, x in enumerate(args) if at not in positions and at - len(args) not in positions]
    return [*dynamic, *((name, kwargs[name]) for name in sorted(kwargs) if name not in names)]


def argument_keywords(fun: Any) -> dict[str, Any]:
    """The keywords by which `jax.jit` made arguments of `fun` static or donated. Any other function has none."""
    if type(fun).__name__ != "PjitFunction":  # `functools.wraps` copies its attributes to other wrappers
        return {}
    names = "static_argnums", "static_argnames", "donate_argnums", "donate_argnames"
    return {name: given for name in names if (given := getattr(fun._jit_info, name))}
