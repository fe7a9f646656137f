"""The parameters of loops, branches and calls, read and written alike on every JAX."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax

from jaxshape.compat.private import control_flow_allowed_effects

T = TypeVar("T")

# Since 0.11, `scan` groups its operands with flat trees where it used to count them.
_HAS_FLAT_TREES = jax.__version_info__ >= (0, 11)
if _HAS_FLAT_TREES:
    from jax._src.flattree import nones, pack  # type: ignore[import-not-found, unused-ignore]


class ScanLayout(NamedTuple):
    """How a scan's operands divide into (consts, carry, xs), and its results into (carry, ys)."""

    num_consts: int
    num_carry: int

    def split_inputs(self, values: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
        """The consts, carry and xs among the operands of the scan, or among the inputs of its body."""
        first_x = self.num_consts + self.num_carry
        return (
            list(values[: self.num_consts]),
            list(values[self.num_consts : first_x]),
            list(values[first_x:]),
        )

    def split_outputs(self, values: Sequence[T]) -> tuple[list[T], list[T]]:
        """The carry and ys among the results of the scan, or among the outputs of its body."""
        return list(values[: self.num_carry]), list(values[self.num_carry :])


def scan_layout(params: Mapping[str, Any]) -> ScanLayout:
    if _HAS_FLAT_TREES:
        consts, carry, _ = params["ft_in"].unpack()
        return ScanLayout(len(consts), len(carry))
    return ScanLayout(params["num_consts"], params["num_carry"])


def scan_layout_params(*, num_consts: int, num_carry: int, num_xs: int, num_ys: int) -> dict[str, Any]:
    """What a scan needs beside `jaxpr`, `length`, `reverse` and `unroll`."""
    if _HAS_FLAT_TREES:
        return {
            "ft_in": pack((nones(num_consts), nones(num_carry), nones(num_xs))),
            "ft_out": pack((nones(num_carry), nones(num_ys))),
        }
    return {"num_consts": num_consts, "num_carry": num_carry}


def run_scan(params: Mapping[str, Any], body: Callable[..., Sequence[Any]], operands: Sequence[Any]) -> list[Any]:
    """The results of a scan that has the flat function `body` in place of its jaxpr."""
    layout = scan_layout(params)
    consts, carry, xs = layout.split_inputs(operands)
    step = lambda carry, x: layout.split_outputs(body(*consts, *carry, *x))
    carry, ys = jax.lax.scan(step, carry, xs, params["length"], params["reverse"], params["unroll"])
    return [*carry, *ys]


def split_while_inputs(params: Mapping[str, Any], values: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
    """The consts of the condition, the consts of the body and the carry among a `while`'s operands.

    `cond_jaxpr` takes the first and the third, and `body_jaxpr` the second and the third.
    """
    first_body = params["cond_nconsts"]
    first_carry = first_body + params["body_nconsts"]
    return list(values[:first_body]), list(values[first_body:first_carry]), list(values[first_carry:])


def carried_operands(primitive: Any, params: Mapping[str, Any], values: Sequence[T]) -> list[T]:
    """The operands from which the carry of a loop starts. Any other operation has none."""
    if primitive.name == "scan":
        return scan_layout(params).split_inputs(values)[1]
    return split_while_inputs(params, values)[2] if primitive.name == "while" else []


def solver_operands(params: Mapping[str, Any], values: Sequence[T]) -> list[T]:
    """The operands of a `custom_linear_solve` that its `jaxprs.solve` takes."""
    counts = params["const_lengths"]
    first = counts.matvec + counts.vecmat
    return [*values[first : first + counts.solve], *values[sum(counts) :]]


def called(params: Mapping[str, Any], values: Sequence[T]) -> tuple[Any, Sequence[T]]:
    """The jaxpr that gives the results of a call or of a `custom_linear_solve`, and the operands that it takes."""
    if "jaxprs" in params:
        return params["jaxprs"].solve, solver_operands(params, values)
    return params["call_jaxpr" if "call_jaxpr" in params else "jaxpr"], values


def branch_platforms(params: Mapping[str, Any]) -> tuple[tuple[str, ...] | None, ...] | None:
    """The platforms of each branch of a `lax.platform_dependent`, or None for an ordinary `cond`.

    The default branch has None. A `cond`'s first operand picks one of `branches`, which takes the others.
    """
    return params.get("branches_platforms")


def may_be_in_loop(effects: Iterable[Any]) -> bool:
    return all(map(control_flow_allowed_effects.contains, effects))
