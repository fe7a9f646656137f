"""The plot of one metric, as SVG that takes its colours from the page. Needs Matplotlib."""

from collections.abc import Sequence

from matplotlib.ticker import LogLocator, NullLocator

from jaxshape.bench.results import VERSIONS, Result
from jaxshape.tools.measure.metrics import Metric
from jaxshape.tools.report.html.figure import COLOURS, as_svg, drawing

_COLOURS = COLOURS | {"expert": COLOURS["warm"], "enzyme": COLOURS["good"]}
_MARKS = {
    "ours": {"marker": "o", "markersize": 6, "zorder": 4},
    "expert": {"marker": "D", "markersize": 7, "markerfacecolor": "none", "zorder": 3},
    "enzyme": {"marker": "x", "markersize": 6, "zorder": 3},
}
_ROW_INCHES = 0.25


def gain_chart(metric: Metric, versions: Sequence[str], results: Sequence[Result]) -> str:
    """One row for each case, with the gain of each version over `jax.jit` and its interval."""
    with drawing(7, _ROW_INCHES * (len(results) + 1)) as figure:
        axes = figure.add_axes((0, 0, 1, 1), xscale="log", frame_on=False)
        extent = [1.0]
        for version in (version for version in versions if version != "jit"):
            ratios = [result.ratio(metric, "jit", version) for result in results]
            if gains := {row: gain for row, gain in enumerate(ratios) if gain}:
                extent += [bound for gain in gains.values() for bound in (gain.low, gain.high)]
                values = [gain.value for gain in gains.values()]
                style = {"color": _COLOURS[version], "linestyle": "none", **_MARKS[version]}
                axes.plot(values, list(gains), label=VERSIONS[version], **style)  # type: ignore[arg-type]
                for row, gain in gains.items():
                    axes.plot([gain.low, gain.high], [row, row], color=_COLOURS[version], linewidth=1.2)
        axes.axvline(1, color=_COLOURS["text"], linewidth=0.8)
        axes.set_xlim(min(extent) / 2, max(extent) * 2)
        axes.set_ylim(len(results), -1)
        axes.set_yticks(range(len(results)), [result.name for result in results])
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if max(extent) < 1e3 * min(extent) else (1,)))
        axes.xaxis.set_minor_locator(NullLocator())
        axes.xaxis.set_major_formatter("{x:g}\N{MULTIPLICATION SIGN}")
        axes.set_xlabel(f"{metric.title} of jax.jit, divided by that of each version: right is better")
        axes.tick_params(length=0, pad=6)
        axes.grid()
        axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=len(_MARKS))
        return as_svg(figure)
