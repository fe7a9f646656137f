"""What was measured of one version of a program."""

from dataclasses import dataclass

from jaxshape.tools.measure.timing import Estimate


@dataclass(frozen=True)
class Measurement:
    """A figure that was not measured is None."""

    seconds: Estimate | None = None  # of one call, once compiled
    compile_seconds: float | None = None  # to the first result: tracing, rewriting, compiling and one run
    peak_bytes: int | None = None  # beyond the arguments, the results included
