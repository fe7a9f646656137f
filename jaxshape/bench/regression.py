"""What has changed between two runs."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from jaxshape.bench.results import WHOLE_SUITE, Result, Run
from jaxshape.bench.table import Row, cell
from jaxshape.tools.measure.metrics import METRICS, written


class Changes(NamedTuple):
    tables: list[list[Row]]
    remarks: list[str]
    regressions: list[str]

    @property
    def verdict(self) -> str:
        return f"Regressions: {len(self.regressions) or 'none'}."


def require_overlap(baseline: Run, titles: Iterable[str]) -> None:
    if {result.title for result in baseline.results}.isdisjoint(titles):
        suites = ", ".join(dict.fromkeys(result.suite for result in baseline.results))
        raise ValueError(f"the two runs have no case in common. The baseline's suites are: {suites or 'none'}")


def changes(baseline: Run, run: Run, tolerance: float) -> Changes:
    """How jaxshape's figures differ from a baseline. Those of `jax.jit` are shown too, to reveal a slower machine."""
    before = {result.title: result for result in baseline.results}
    pairs = [(before[result.title], result) for result in run.results if result.title in before]
    remarks = [
        f"{key} differs: {baseline.environment.get(key, 'none')} then, {run.environment.get(key, 'none')} now"
        for key in baseline.environment | run.environment
        if baseline.environment.get(key) != run.environment.get(key)
    ]
    measured = [(old, new) for old, new in pairs if old.status == new.status == "ok"]
    if unmeasured := len(before.keys() | {result.title for result in run.results}) - len(measured):
        remarks.append(f"cases without figures in both runs, which are left out: {unmeasured}")
    regressions = [
        f"{new.title} was ok, and is now {new.status}: {new.message}"
        for old, new in pairs
        if old.status == "ok" and new.is_broken
    ]
    had_figures = {result.suite for result in baseline.results if result.status == "ok"}
    regressions += [
        f"{result.suite} was ok, and now cannot be imported: {result.message}"
        for result in run.results
        if result.name == WHOLE_SUITE and result.suite in had_figures
    ]
    metrics = [name for name in run.metrics if name in baseline.metrics]
    remarks += [f"{METRICS[name].title} is in one run only" for name in {*run.metrics} ^ {*baseline.metrics}]
    tables = [list(_rows(name, measured, tolerance, regressions)) for name in metrics]
    return Changes(tables, remarks, regressions)


def _rows(name: str, pairs: list[tuple[Result, Result]], tolerance: float, regressions: list[str]) -> Iterator[Row]:
    metric = METRICS[name]
    yield Row("head", metric.title, ["baseline", "now", "now/baseline", "for jax.jit", ""])
    for old, new in pairs:
        then, now = old.figure(metric, "ours"), new.figure(metric, "ours")
        if then is None or now is None:
            continue
        jit_then, jit_now = old.figure(metric, "jit"), new.figure(metric, "jit")
        control = jit_now / jit_then if jit_then and jit_now else None
        figures = [cell(metric, then), cell(metric, now)]
        worse = now.low > then.high * (1 + metric.noise * tolerance) + metric.slack
        if worse:
            regressions.append(f"{new.title}: {metric.title} rose from {figures[0]} to {figures[1]}")
        cells = [*figures, written(now / then), written(control), "REGRESSION" if worse else ""]
        yield Row("failed" if worse else "case", new.title, cells)
