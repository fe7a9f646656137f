"""Finds the fastest of a program's close candidates, by changing one decision at a time."""

import sys
from collections import Counter
from collections.abc import Callable
from typing import Any

from jaxshape.rewrite.context import Context
from jaxshape.rewrite.errors import OptimizationError, Refusal
from jaxshape.rewrite.outcome import Outcome
from jaxshape.system.units import format_seconds
from jaxshape.tools.measure.timing import time_in_turns
from jaxshape.tools.tuning import dry_run
from jaxshape.tools.tuning.choice import Choice, CloseCalls
from jaxshape.tools.tuning.fingerprint import fingerprint

MAX_CHANGES = 8
_BUDGET = 0.2  # seconds, for each comparison
_MARGIN = 0.03  # the share by which a candidate must win, so that noise decides little
_HOPELESS = 3  # a candidate whose first runs take this many times as long needs no more


def fastest(build: Callable[[Choice], Outcome], device: Any, name: str) -> tuple[Choice, dict[str, float]]:
    """The choice, and the seconds of each candidate that was timed."""
    best, first = Choice(), build(Choice())
    changes, seen = [*_changes(first.context), Choice(as_written=True)], {fingerprint(first.runnable)}
    times: dict[str, float] = {}
    arguments, incumbent = None, None
    for place, change in enumerate(changes, 1):
        choice = change if change.as_written else best | change
        try:
            jaxpr = build(choice).runnable
        except (OptimizationError, Refusal) as error:  # it does not fit the memory limit, or does not settle
            _show(f"{name} [{place}/{len(changes)}] {choice}: left out, because {error}")
            continue
        if (identity := fingerprint(jaxpr)) in seen:
            continue
        seen.add(identity)
        if incumbent is None or arguments is None:
            _show(f"{name} on {device.device_kind}: timing up to {len(changes) + 1} candidates")
            arguments = dry_run.made_up_arguments([x.aval for x in first.before.inputs], device)
            incumbent = dry_run.timer(first.runnable, arguments)
        challenger = dry_run.timer(jaxpr, arguments)
        old, new = _race(incumbent, challenger)
        times[str(best)], times[str(choice)] = old, new
        _show(f"{name} [{place}/{len(changes)}] {choice}: {format_seconds(new)} against {format_seconds(old)}")
        if new < (1 - _MARGIN) * old:
            best, incumbent = choice, challenger
    if times:
        _show(f"{name}: keeping {best}")
    return best, times


def _changes(context: Context) -> list[Choice]:
    """The rules to do without and the close calls to reverse, those with the most time at stake first."""
    stakes: Counter[Choice] = Counter()
    for rewrite in context.gains:
        stakes[Choice(without=frozenset([rewrite.rule]))] += round(1e9 * rewrite.after.seconds)
    if isinstance(calls := context.model.override, CloseCalls):
        stakes.update({Choice(overruled=frozenset([call])): stake for call, stake in calls.stakes.items()})
    return [change for change, _ in stakes.most_common(MAX_CHANGES)]


def _race(*timers: Callable[[], float]) -> list[float]:
    first = [min(timer(), timer()) for timer in timers]
    if max(first) > _HOPELESS * min(first) and max(first) > _BUDGET / 10:
        return first
    return [estimate.value for estimate in time_in_turns(dict(enumerate(timers)), _BUDGET).values()]


def _show(text: str) -> None:
    print(f"jaxshape: tuning {text}", file=sys.stderr, flush=True)
