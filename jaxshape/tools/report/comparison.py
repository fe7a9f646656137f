"""What `compare` measured."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from jaxshape.system.units import format_bytes, format_number, format_seconds
from jaxshape.tools.measure.timing import Estimate, Measurement
from jaxshape.tools.report.display import Displayed


@dataclass(frozen=True, repr=False)
class Comparison(Displayed):
    """A function under `jax.jit` (`before`) and under `jaxshape.optimize` (`after`).

    `max_error` is the largest difference in any output, as a share of that output's largest finite
    magnitude. It is infinite if a shape, a dtype, an integer, a NaN or an infinity differs.
    """

    name: str
    before: Measurement
    after: Measurement
    max_error: float
    families: dict[str, Estimate] | None = None  # see `by_family`
    _measure_families: Callable[[], dict[str, Estimate]] = field(default=dict, compare=False)

    @property
    def speedup(self) -> float:
        """The run time before, divided by the run time after."""
        return self._gain.value

    def by_family(self) -> "Comparison":
        """This comparison with `families`: how many times slower the program is without each that fired."""
        return replace(self, families=self._measure_families())

    @property
    def _gain(self) -> Estimate:
        assert self.before.seconds and self.after.seconds  # compare always times both
        return self.before.seconds / self.after.seconds

    def __repr__(self) -> str:
        columns = [
            ["", "run time", "compile time", "peak memory"],
            ["jax.jit", *_cells(self.before)],
            ["jaxshape", *_cells(self.after)],
        ]
        table = [
            f"  {label:12}{before:>16}{after:>16}" for label, before, after in zip(*columns, strict=True)
        ]
        error = f"{self.max_error:.2g} of the largest value" if self.max_error else "none"
        families = [
            f"  without {family}: {format_number(gain.value)} times the run time"
            for family, gain in (self.families or {}).items()
        ]
        return "\n".join([f"{self.name}: {_verdict(self._gain)}", *table, f"  largest error: {error}", *families])

    def _markup(self) -> str:
        from jaxshape.tools.report.html.pages import comparison_page

        return comparison_page(
            self.name, _verdict(self._gain), [self.before, self.after], self.max_error, self.families
        )


def _verdict(gain: Estimate) -> str:
    interval = f"{format_number(gain.low)} to {format_number(gain.high)}"
    if gain.low <= 1 <= gain.high:
        return f"no clear change from jax.jit ({interval} times its speed)"
    return f"{format_number(gain.value)} times the speed of jax.jit ({interval})"


def _cells(figures: Measurement) -> list[str]:
    seconds = figures.seconds
    return [
        "-" if seconds is None else f"{format_seconds(seconds.value)} ±{seconds.spread:.0%}",
        "-" if figures.compile_seconds is None else format_seconds(figures.compile_seconds),
        "-" if figures.peak_bytes is None else format_bytes(figures.peak_bytes),
    ]
