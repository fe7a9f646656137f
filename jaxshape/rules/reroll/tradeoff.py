"""Weighs the compile time that rolling loops saves against the run time that it may lose."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from jaxshape.ir.graph import Graph, Node, result_p
from jaxshape.ir.properties import VIEWS
from jaxshape.rewrite.context import Context
from jaxshape.rules.reroll.fusion import extra_passes, shares_kernels
from jaxshape.rules.reroll.plan import LoopPlan, LoopPlanner, StackRows
from jaxshape.rules.reroll.trips import Column
from jaxshape.system.units import format_seconds

# What XLA takes to compile, in seconds.
_PER_OPERATION = 4e-3
_PER_SHARED_OPERATION = 4e-4  # where the trips have equal kernels, which XLA compiles once
_PER_ROW = 2e-3  # a row of a result that is taken out by itself
_PER_LOOP = 0.25

_CALLS = 2000  # a loop is rolled if the program is still ahead after this many calls
_MAX_SLOWDOWN = 0.2  # of the whole program
_MAX_STACKED_BYTES = 1 << 28
_OPERATIONS_PER_KERNEL = 4


class Balance(NamedTuple):
    saved: float  # seconds of compiling
    lost: float  # seconds in each call
    stacked_bytes: float


class Tradeoff:
    def __init__(self, live: Graph, traced: Graph, planner: LoopPlanner, context: Context) -> None:
        self._live, self._users, self._planner, self._context = live, traced.users, planner, context
        self.estimates = {plan: self._estimate(plan) for plan in planner.plans}

    def objections(self) -> dict[LoopPlan, str]:
        """Returns the loops that should stay unrolled, each with the reason."""
        found = {plan: reason for plan, x in self.estimates.items() if (reason := self._objection(x))}
        return found or self._slowest()

    def _objection(self, estimate: Balance) -> str | None:
        context, runs = self._context, self._context.runs
        room = min(_MAX_STACKED_BYTES, (context.options.memory_limit or math.inf) / 8)
        if context.is_partitioned:
            return "XLA might partition a loop over the devices in another way"
        if estimate.saved <= 0:
            return "a loop would compile no faster"
        if estimate.saved <= _CALLS * runs * estimate.lost:
            saved, lost = format_seconds(estimate.saved), format_seconds(runs * estimate.lost)
            return f"a loop would save an estimated {saved} of compiling, and lose {lost} in each call"
        if estimate.stacked_bytes > room:
            return f"a loop would need {estimate.stacked_bytes / 2**20:.1f} MiB for stacked copies"

    def _slowest(self) -> dict[LoopPlan, str]:
        """Returns the loops to leave unrolled so that the program keeps its speed, the least profitable first."""
        model, graph = self._context.model, self._live
        launches = model.kernel(0, 0, len(graph.nodes) / _OPERATIONS_PER_KERNEL)
        seconds = (model.of_graph(graph) + launches).seconds
        lost, found = sum(estimate.lost for estimate in self.estimates.values()), {}
        reason = f"copies into and out of loops would slow the program by an estimated {lost / seconds:.0%}"
        for plan, estimate in sorted(self.estimates.items(), key=lambda item: -item[1].lost / item[1].saved):
            if lost > _MAX_SLOWDOWN * seconds:
                found[plan] = reason
                lost -= estimate.lost
        return found

    def _estimate(self, plan: LoopPlan) -> Balance:
        loop, model = plan.loop, self._context.model
        operations = sum(x[0].primitive is not result_p for x in (*plan.computed, *plan.filled))
        rows = [x for x in plan.exported if loop.made_in[x][0] in plan.stacked and not self._is_joined(x)]
        per_operation = _PER_SHARED_OPERATION if shares_kernels(plan) else _PER_OPERATION
        saved = operations * (loop.trips - 1) * per_operation

        def in_all_trips(columns: Iterable[Column]) -> float:
            return loop.trips * sum(model.bytes_of(column[0]) for column in columns)

        packed = sum(len(column) * model.bytes_of(column[0]) for column in plan.packed)
        kept = in_all_trips(plan.stacked)
        read = in_all_trips(column for column, feed in plan.fed.items() if isinstance(feed, StackRows))
        carried = in_all_trips(extra_passes(plan))
        # Unrolled, about half of what is kept and read again goes through memory too.
        moved = 2 * (packed + carried + sum(map(model.bytes_of, rows))) + (kept + read) / 2
        # A loop reuses its buffers and its kernels' code, which on a CPU makes up for counting the trips.
        counting = max(model.rates["trip_seconds"] - model.rates["kernel_seconds"], 0)
        lost = model.kernel(0, moved, kernels=0).seconds + loop.trips * counting
        return Balance(saved - _PER_LOOP - _PER_ROW * len(rows), lost, packed + kept)

    def _is_joined(self, node: Node) -> bool:
        """Whether the node only goes into a stack or a concatenation, which then needs no single rows."""
        readers = lambda node: [user for user in self._users[node] if user in self._planner.needed]
        found = readers(node)
        while len(found) == 1 and found[0].primitive in VIEWS:
            found = readers(found[0])
        return bool(found) and all(user.primitive.name in ("stack", "concatenate") for user in found)
