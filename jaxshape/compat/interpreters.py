"""Registers our call primitives with other interpreters of jaxprs, such as `sparsify` and Pallas.

Each then treats a call as it does a `jit`: it goes through the body as written. These modules are slow to import,
and a function may be traced before they are, so each gets its rule when it is imported.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

from jax.extend.core.primitives import jit_p

from jaxshape.compat import Primitive
from jaxshape.system.imports import after_import


def _by_parameters(module: Any, jit_rule: Any, *args: Any, call_jaxpr: Any, **_: Any) -> Any:
    return jit_rule(*args, jaxpr=call_jaxpr)


def _by_equation(module: Any, jit_rule: Any, eqn: Any, *args: Any) -> Any:
    return jit_rule(eqn.replace(params={"jaxpr": eqn.params["call_jaxpr"]}), *args)


def _sparse(module: Any, jit_rule: Any, environment: Any, *values: Any, call_jaxpr: Any, **_: Any) -> Any:
    return module.eval_sparse(call_jaxpr.jaxpr, call_jaxpr.consts, values, environment)


_RULES: dict[str, Callable[..., Any]] = {
    "jax.experimental.sparse.transform": _sparse,
    "jax._src.pallas.cost_estimate": _by_parameters,
    "jax._src.pallas.fuser.block_spec": _by_parameters,
    "jax._src.pallas.mosaic.lowering": _by_parameters,
    "jax._src.pallas.mosaic_gpu.lowering": _by_parameters,
    "jax._src.pallas.triton.lowering": _by_parameters,
    "numpyro.ops.provenance": _by_equation,
}


def teach_interpreters(calls: Sequence[Primitive]) -> None:
    def teach(module: ModuleType) -> None:
        for table in _tables(module):
            table.update(dict.fromkeys(calls, functools.partial(_RULES[module.__name__], module, table[jit_p])))

    after_import(dict.fromkeys(_RULES, teach))


def _tables(module: ModuleType) -> Iterator[dict[Any, Any]]:
    """A module's tables that have a rule for `jit`, whatever their names. Some are nested, by kind of kernel."""
    for outer in [value for value in vars(module).values() if isinstance(value, dict)]:
        yield from (table for table in (outer, *outer.values()) if isinstance(table, dict) and jit_p in table)
