"""The plots of the notebook reports."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from jaxshape.system.units import format_bytes, format_number, format_seconds
from jaxshape.tools.measure.timing import Estimate, Measurement
from jaxshape.tools.report.html.figure import COLOURS, as_svg, drawing

_MOST_POINTS = 600


def memory_chart(profiles: Mapping[str, Sequence[int]], shared: Sequence[int]) -> str:
    """The bytes in use during each step of each program. `shared` has the in-place steps of the last."""
    largest = max(max(map(abs, profile), default=0) for profile in profiles.values())
    unit = 1024 ** min(max(largest.bit_length() - 1, 0) // 10, 3)
    colours = [COLOURS["faint"], COLOURS["ours"]][-len(profiles) :]
    with drawing(10, 2.6) as figure:
        margins = {"left": 0.075, "right": 0.98, "bottom": 0.17, "top": 0.88, "wspace": 0.06}
        panels = figure.subplots(1, len(profiles), sharey=True, squeeze=False, gridspec_kw=margins)[0]
        for axes, (title, profile), colour in zip(panels, profiles.items(), colours, strict=True):
            heights = np.array(profile or [0]) / unit
            starts = np.arange(0, len(heights), -(-len(heights) // _MOST_POINTS))
            # The corners of the steps. `stairs` would take longer than all the rest of the chart.
            edges = np.repeat(np.append(starts, len(heights)) + 0.5, 2)[1:-1]
            tops = np.repeat(np.maximum.reduceat(heights, starts), 2)
            axes.fill_between(edges, tops, color=colour, alpha=0.2, linewidth=0).sticky_edges.y.append(0)
            axes.plot(edges, tops, color=colour, linewidth=1.3)
            axes.set_title(f"{title}: peak {format_bytes(max([0, *profile]))}", loc="left", fontsize=10, y=1)
            axes.set(xlabel="step", xlim=(0.5, edges[-1]), frame_on=False, axisbelow=True)
            axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
            axes.tick_params(length=0)
            axes.grid(axis="y")
        if marks := list(shared[:: -(-len(shared) // 120) or 1]):
            x, y, size = np.add(marks, 1), heights[marks], 4.5 if len(marks) < 30 else 2.5
            axes.plot(x, y, "o", color=COLOURS["good"], ms=size, label="in place", clip_on=False)
            axes.legend(loc="lower right", bbox_to_anchor=(1, 1), borderaxespad=0, handletextpad=0)
        panels[0].set_ylabel(f"{format_bytes(unit).split()[1]} beyond the arguments")
        return as_svg(figure, is_cropped=False)


def comparison_chart(sides: Sequence[Measurement], error: float) -> str:
    """Four panels, each with a bar for `jax.jit` and one for jaxshape."""
    with drawing(11, 1.15) as figure:
        panels = figure.subplots(1, 4, sharey=True, gridspec_kw={"wspace": 0.12})
        _bars(panels[0], "Run time", [x.seconds for x in sides], format_seconds)
        _bars(panels[1], "Compile time", [Estimate.single(x.compile_seconds) for x in sides], format_seconds)
        _bars(panels[2], "Peak memory", [Estimate.single(x.peak_bytes) for x in sides], format_bytes)
        _error(panels[3], error)
        panels[0].set_yticks([0, 1], ["jax.jit", "jaxshape"])
        panels[0].set_ylim(1.6, -0.6)
        return as_svg(figure)


def family_chart(gains: Mapping[str, Estimate]) -> str:
    """How many times slower the program runs without each family of rules."""
    with drawing(7, 0.36 * len(gains) + 0.1) as figure:
        axes = figure.subplots()
        times = lambda gain: f"{format_number(gain)}\N{MULTIPLICATION SIGN}"
        _bars(axes, "", list(gains.values()), times, [COLOURS["ours"]] * len(gains))
        axes.axvline(1, color=COLOURS["faint"], linewidth=0.8, linestyle=":")
        axes.set_yticks(range(len(gains)), list(gains))
        axes.set_ylim(len(gains) - 0.4, -0.6)
        return as_svg(figure)


def _bars(
    axes: Axes,
    title: str,
    figures: Sequence[Estimate | None],
    write: Callable[[float], str],
    colours: Sequence[str] = (COLOURS["faint"], COLOURS["ours"]),
) -> None:
    for row, (figure, colour) in enumerate(zip(figures, colours, strict=True)):
        if figure is None:
            _label(axes, "not measured", 0, row)
            continue
        axes.barh(row, figure.value, 0.62, color=colour, alpha=0.75, linewidth=0)
        if figure.low < figure.high:
            axes.plot([figure.low, figure.high], [row, row], "|-", color=COLOURS["text"], linewidth=1)
        _label(axes, write(figure.value), figure.high, row)
    axes.set_xlim(0, 1.6 * max((figure.high for figure in figures if figure), default=0) or 1)
    _frame(axes, title)


def _error(axes: Axes, error: float) -> None:
    """Draws the error on a logarithmic scale, from double precision up to the size of the values themselves."""
    digits = 17
    length = float(np.clip(np.log10(error) + digits, 0, digits)) if error else 0
    axes.barh(1, length, 0.62, color=COLOURS["ours" if error < 1e-2 else "bad"], alpha=0.75, linewidth=0)
    _label(axes, "the reference", 0, 0)
    _label(axes, f"{error:.1e}" if error else "none", length, 1)
    axes.set_xlim(0, 1.3 * digits)
    _frame(axes, "Error (log scale)")


def _label(axes: Axes, text: str, x: float, row: int) -> None:
    axes.annotate(text, (x, row), (5, 0), textcoords="offset points", va="center")


def _frame(axes: Axes, title: str) -> None:
    axes.set_title(title, loc="left", fontsize=10)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.set_xticks([])
    axes.tick_params(length=0)
