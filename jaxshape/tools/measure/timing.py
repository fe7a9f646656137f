"""Run times with intervals, taken in turns so that the machine's noise falls on all calls alike."""

import statistics
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from jaxshape.system.stored import Positive

Key = TypeVar("Key", bound=Hashable)

MIN_ROUNDS = 6  # the fewest samples whose range holds the median with 95% confidence
_TURN_SECONDS = 0.004
_SLOW_SECONDS = 0.1  # a call this long does not notice that another has emptied the caches


@dataclass(frozen=True)
class Estimate:
    """A positive quantity, and an interval that holds it with 95% confidence."""

    value: Positive
    low: Positive
    high: Positive

    @classmethod
    def median_of(cls, samples: Sequence[float]) -> "Estimate":
        """The median, between two order statistics. This assumes nothing of the distribution."""
        ordered, count = sorted(samples), len(samples)
        # The number of samples under the true median is binomial, and so close to normal.
        outside = max(int((count - 1.96 * count**0.5 - 1) / 2), 0)
        return cls(statistics.median(ordered), ordered[outside], ordered[-1 - outside])

    @classmethod
    def single(cls, reading: float | None) -> "Estimate | None":
        """An estimate from one reading, with no interval."""
        return None if reading is None else cls(reading, reading, reading)

    def __truediv__(self, other: "Estimate") -> "Estimate":
        return Estimate(self.value / other.value, self.low / other.high, self.high / other.low)

    @property
    def spread(self) -> float:
        """The share by which the interval reaches up and down from its geometric middle."""
        return (self.high / self.low) ** 0.5 - 1


@dataclass(frozen=True)
class Measurement:
    """The figures of one version of a program. One that was not measured is None."""

    seconds: Estimate | None = None  # of one call, once compiled
    compile_seconds: Positive | None = None  # to the first result: tracing, rewriting, compiling and one run
    peak_bytes: int | None = None  # beyond the arguments, the results included


def time_in_turns(timers: Mapping[Key, Callable[[], float]], budget: float) -> dict[Key, Estimate]:
    """The seconds that each call takes. A timer makes one call, compiled already, and returns its time.

    Rounds go on for `budget` seconds, and `MIN_ROUNDS` at least. Each round starts with another call.
    """
    keys = list(timers)
    samples: dict[Key, list[float]] = {key: [] for key in keys}
    deadline, rounds = time.perf_counter() + budget, 0
    while rounds < MIN_ROUNDS or time.perf_counter() < deadline:
        for place in range(len(keys)):
            key = keys[(rounds + place) % len(keys)]
            samples[key].append(_best_of_turn(timers[key]))
        rounds += 1
    return {key: Estimate.median_of(times) for key, times in samples.items()}


def _best_of_turn(timer: Callable[[], float]) -> float:
    """The shortest of a few calls in a row. The first warms the caches for the rest."""
    deadline = time.perf_counter() + _TURN_SECONDS
    best = timer()
    if best < _SLOW_SECONDS:
        best = min(best, timer())
    while time.perf_counter() < deadline:
        best = min(best, timer())
    return best
