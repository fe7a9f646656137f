"""Runs a plan one step at a time, and measures the time and the buffers of each step."""

import functools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import jax

from jaxshape.compat import itemsize
from jaxshape.compat.arrays import buffers
from jaxshape.stepwise.runner import Execution
from jaxshape.system.units import format_bytes, format_seconds


@dataclass(frozen=True, repr=False)
class StepRecord:
    """One step that has run. Bytes are those of one device after the step, beyond the arguments."""

    operation: str
    source: str
    results: tuple[str, ...]
    seconds: float
    live_bytes: int  # of the arrays that the run holds
    planned_bytes: int
    overwritten: tuple[str, ...]  # the operands at whose address a result now lies
    read: Callable[[], list[Any]] = field(compare=False)  # copies of the results, until the next step runs

    def __repr__(self) -> str:
        in_place = f" over {', '.join(self.overwritten)}" if self.overwritten else ""
        step = f"{', '.join(self.results) or '_'} = {self.operation}{in_place}"
        memory = f"{format_bytes(self.live_bytes):>9} live, {format_bytes(self.planned_bytes)} planned"
        return f"{step:36} {format_seconds(self.seconds):>8} {memory}"


def records(run: Execution) -> Iterator[StepRecord]:
    """Runs the steps one at a time, and yields a record after each."""
    sizes = {name: _size(value) for name, value in run.values.items()}
    live = 0
    for place, action in enumerate(run.executable.placement):
        step = run.executable.steps.program.steps[action.step]
        addresses = {name: _addresses(run.values[name]) for name in step.operands}
        start = time.perf_counter()
        results = jax.block_until_ready(run.advance(place))
        seconds = time.perf_counter() - start
        written = {address for result in results for address in _addresses(result)}
        sizes |= zip(step.results, map(_size, results), strict=True)
        live += sum(sizes[name] for name in step.results)
        live -= sum(sizes[name] for name in (*step.operands, *step.results) if name not in run.values)
        overwritten = tuple(name for name in step.operands if addresses[name] & written)
        read = functools.partial(_copies, results, count=len(results))
        yield StepRecord(step.operation, step.source, step.results, seconds, live, action.live_bytes, overwritten, read)
        results.clear()


def _copies(results: list[Any], count: int) -> list[Any]:
    if len(results) < count:
        raise ValueError("The run has moved on, and may have overwritten these results. Read them in the loop.")
    return list(map(_copy, results))


def _copy(value: Any) -> Any:
    if isinstance(value, jax.Ref):
        return value[...]
    return value.copy() if isinstance(value, jax.Array) else value


def _addresses(value: Any) -> set[int]:
    return {address for address, _ in buffers(value)}


def _size(value: Any) -> int:
    if isinstance(value, jax.Ref):
        return value.size * itemsize(value.dtype)
    return max((size for _, size in buffers(value)), default=0)
