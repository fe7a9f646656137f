"""What is known of one version of a program, and how such figures are written."""

from dataclasses import dataclass

from jaxshape.measure.timing import Estimate


@dataclass(frozen=True)
class Measurement:
    """A figure that was not measured is None."""

    seconds: Estimate | None = None  # of one call, once compiled
    compile_seconds: float | None = None  # to the first result: tracing, rewriting, compiling and one run
    peak_bytes: int | None = None  # beyond the arguments, the results included


def format_number(value: float) -> str:
    """Three significant digits, without an exponent for the sizes that ratios have."""
    rounded = float(f"{value:.3g}")
    if rounded >= 100:
        return f"{value:.0f}"
    return f"{value:.1f}" if rounded >= 10 else f"{value:.2f}" if rounded >= 0.1 else f"{value:.2g}"


def format_seconds(seconds: float) -> str:
    unit, size = ("s", 1.0) if seconds >= 1 else ("ms", 1e-3) if seconds >= 1e-3 else ("us", 1e-6)
    return f"{format_number(seconds / size)} {unit}"


def format_bytes(count: float) -> str:
    for unit, size in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= size:
            return f"{format_number(count / size)} {unit}"
    return f"{count:.0f} B"
