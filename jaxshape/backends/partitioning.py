"""Compares two forms of a program that XLA partitions over several devices.

Types do not show how XLA will shard a value, and a rewrite that saves work may yet move more between devices.
So both forms are compiled, with the shardings of the real arguments.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxshape.compat import ClosedJaxpr
from jaxshape.compat.devices import Layout, lower_alone
from jaxshape.compat.hlo import assigned_bytes
from jaxshape.compat.transfers import transferred_bytes
from jaxshape.system.units import format_bytes

_NO_TUNING = {"xla_backend_optimization_level": 0}  # of machine code that never runs
_NOISE = 1.1  # in XLA's count of operations, which changes as it fuses


class Partitioned(NamedTuple):
    transferred: int
    shardings: list[Any]  # of the results
    seconds: float  # estimated, for one device
    peak_bytes: int | None  # on one device, where the backend tells


def partition(jaxpr: ClosedJaxpr, layout: Layout, seconds: float) -> Partitioned:
    """Compiles a program for its devices, and returns its transfers, shardings, time and memory.

    `seconds` is the estimate for the whole program. It is scaled by the share of the operations that one device does.
    """
    lowered = lower_alone(jaxpr, layout)
    compiled = lowered.compile(_NO_TUNING)
    whole, part = ((stage.cost_analysis() or {}).get("flops", 0) for stage in (lowered, compiled))
    share = min(part / whole, 1) if whole > 0 and part > 0 else 1
    moved = transferred_bytes(compiled.as_text())
    return Partitioned(moved, compiled.output_shardings, seconds * share, assigned_bytes(compiled))


def objection(before: Partitioned, after: Partitioned, ranks: Sequence[int]) -> str | None:
    """Returns the reason why `after` may not replace `before`, or None. `ranks` are those of the results."""
    if after.transferred > before.transferred:
        moved = f"{format_bytes(after.transferred)} against {format_bytes(before.transferred)} as written"
        return f"the devices would exchange {moved}"
    if not all(a.is_equivalent_to(b, n) for a, b, n in zip(before.shardings, after.shardings, ranks, strict=True)):
        return "XLA would shard a result in another way"
    if after.seconds > _NOISE * before.seconds:
        return "each device would do more work, as XLA would repeat a part of it on all of them"
