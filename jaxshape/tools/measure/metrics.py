"""The three things that are measured, described alike, so that one table and one chart serve them all."""

from collections.abc import Callable
from typing import NamedTuple

from jaxshape.system.units import format_bytes, format_number, format_seconds
from jaxshape.tools.measure.timing import Estimate, Measurement


class Metric(NamedTuple):
    """A figure of which less is better. `noise` and `slack` say how much worse it may read when nothing has changed."""

    title: str
    read: Callable[[Measurement], Estimate | None]
    format: Callable[[float], str]
    noise: float = 1  # a multiple of the tolerance
    slack: float = 0  # in the metric's unit
    floor: float = 0  # smaller readings count as equal in the harness


METRICS = {
    "speed": Metric("run time", lambda m: m.seconds, format_seconds),
    "compile": Metric("compile time", lambda m: Estimate.single(m.compile_seconds), format_seconds, noise=5, slack=0.1),
    # Resident memory moves by some hundred KiB on its own.
    "memory": Metric("peak memory", lambda m: Estimate.single(m.peak_bytes), format_bytes, slack=2**22, floor=2**20),
}


def written(figure: Estimate | None, write: Callable[[float], str] = format_number) -> str:
    """Returns a figure as text, with its spread if it has one."""
    if figure is None:
        return "-"
    return write(figure.value) + (f" ±{figure.spread:.0%}" if figure.low < figure.high else "")
