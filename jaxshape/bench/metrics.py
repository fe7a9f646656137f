"""The three things that are measured, described alike, so that one table and one chart serve them all."""

import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from jaxshape.bench.results import Result
from jaxshape.system.units import format_bytes, format_seconds
from jaxshape.tools.measure.timing import Estimate, Measurement

_MIB = 2**20


@dataclass(frozen=True)
class Metric:
    """A figure of which less is better. `noise` and `slack` say how much worse it may read when nothing has changed."""

    title: str
    read: Callable[[Measurement], Estimate | None]
    format: Callable[[float], str]
    noise: float  # a multiple of the tolerance
    slack: float  # in the metric's unit

    def of(self, result: Result, version: str) -> Estimate | None:
        measurement = result.measurements.get(version)
        return self.read(measurement) if measurement else None

    def ratio(self, result: Result, top: str, bottom: str) -> Estimate | None:
        numerator, denominator = self.of(result, top), self.of(result, bottom)
        return numerator / denominator if numerator and denominator else None

    def mean_over_ours(self, results: Iterable[Result], version: str) -> float | None:
        """The geometric mean of the ratios, over the cases that have both figures."""
        ratios = [ratio.value for result in results if (ratio := self.ratio(result, version, "ours"))]
        return statistics.geometric_mean(ratios) if ratios else None


METRICS = {
    "speed": Metric("run time", lambda m: m.seconds, format_seconds, noise=1, slack=0),
    "compile": Metric("compile time", lambda m: Estimate.single(m.compile_seconds), format_seconds, noise=5, slack=0.1),
    # Resident memory moves by some hundred KiB on its own, so smaller peaks count as equal.
    "memory": Metric(
        "peak memory",
        lambda m: Estimate.single(m.peak_bytes, floor=_MIB),
        lambda peak: format_bytes(peak) if peak > _MIB else "<1 MiB",
        noise=1,
        slack=4 * _MIB,
    ),
}
