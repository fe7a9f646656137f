"""Results as rows of cells, and those as text."""

import itertools
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from jaxshape.bench.results import VERSIONS, Result, Run
from jaxshape.system.units import format_number
from jaxshape.tools.measure.metrics import METRICS, Metric, written
from jaxshape.tools.measure.timing import Estimate

_CELL_WIDTH = 13


class Row(NamedTuple):
    kind: Literal["head", "suite", "case", "mean", "ok", "wrong", "failed", "skipped"]
    label: str
    cells: Sequence[str] = ()
    remark: str = ""  # stands in place of cells


def rows(metric: Metric | None, versions: Sequence[str], results: Iterable[Result]) -> Iterator[Row]:
    """The table of one metric, or of the checks alone. Each row comes as soon as its result does."""
    others = [version for version in versions if version != "ours"]

    def means(label: str, group: Sequence[Result]) -> Iterator[Row]:
        if metric and any(result.status == "ok" for result in group):
            ratios = [_mean_over_ours(metric, group, other) for other in others]
            yield Row("mean", label, [""] * len(versions) + [format_number(x) if x else "-" for x in ratios])

    if metric:
        yield Row("head", metric.title, [*(VERSIONS[v] for v in versions), *(f"{v}/ours" for v in others)])
    groups: list[list[Result]] = []
    for suite, group in itertools.groupby(results, lambda result: result.suite):
        yield Row("suite", suite)
        groups.append([])
        for result in group:
            groups[-1].append(result)
            if metric and result.status == "ok":
                figures = [cell(metric, result.figure(metric, version)) for version in versions]
                ratios = [written(result.ratio(metric, other, "ours")) for other in others]
                yield Row("case", result.name, figures + ratios)
            else:
                status = result.status.upper() if result.is_broken else result.status
                yield Row(result.status, result.name, remark=": ".join(filter(None, [status, result.message])))
        yield from means("geometric mean", groups[-1])
    if len(groups) > 1:
        yield from means("geometric mean of all", list(itertools.chain(*groups)))


def cell(metric: Metric, figure: Estimate | None) -> str:
    return "-" if figure is None else "<" * (figure.value <= metric.floor) + metric.format(figure.value)


def _mean_over_ours(metric: Metric, results: Iterable[Result], version: str) -> float | None:
    """Returns the geometric mean of a version's figure divided by ours, over the cases that have both."""
    ratios = [ratio.value for result in results if (ratio := result.ratio(metric, version, "ours"))]
    return statistics.geometric_mean(ratios) if ratios else None


def as_text(table: Iterable[Row], names: Iterable[str]) -> Iterator[str]:
    """The lines of a table. `names` are those of its cases, which may still be running."""
    width = max(len(name) for name in [*names, "geometric mean of all"]) + 2
    for row in table:
        label = row.label if row.kind in ("head", "suite") else f"  {row.label}"
        cells = "".join(f" {text:>{_CELL_WIDTH - 1}}" for text in row.cells)
        yield f"{label:{width}}{cells}  {row.remark}".rstrip()


def notes(run: Run) -> list[str]:
    return [f"{result.title}: {note}" for result in run.results for note in result.notes]


def summary(run: Run) -> str:
    counts = Counter(result.status for result in run.results)
    text = "Cases: " + (", ".join(f"{count} {status}" for status, count in counts.items()) or "none") + "."
    if gain := _mean_over_ours(METRICS["speed"], run.results, "jit"):
        text += f" jaxshape runs at {format_number(gain)} times the speed of jax.jit"
        share = _mean_over_ours(METRICS["speed"], run.results, "expert")
        text += f", and {format_number(share)} times that of the expert." if share else "."
    return text
