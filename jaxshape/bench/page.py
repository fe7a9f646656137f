"""A run as one HTML file, which needs no network and follows the reader's light or dark theme."""

import importlib.util
from collections.abc import Iterable, Iterator
from html import escape

from jaxshape.bench import table
from jaxshape.bench.regression import Changes
from jaxshape.bench.results import Run
from jaxshape.tools.measure.metrics import METRICS
from jaxshape.tools.report.html.document import fragment, standalone

PLOTS_HINT = "Plots need Matplotlib: pip install matplotlib"

_STYLE = """
dl { display: grid; grid-template-columns: max-content auto; gap: 0 1rem; }
dt, .skipped { color: var(--faint); }
dd { margin: 0; overflow-wrap: anywhere; }
.suite, .mean { font-weight: 600; }
.jaxshape .suite td { padding-top: .9rem; }
.wrong, .failed { color: var(--bad); }
"""


def can_plot() -> bool:
    return importlib.util.find_spec("matplotlib") is not None


def as_html(run: Run, changes: Changes | None = None) -> str:
    return standalone("jaxshape bench", fragment("\n".join(_page(run, changes)), _STYLE))


def _page(run: Run, changes: Changes | None) -> Iterator[str]:
    yield f"<h1>jaxshape bench</h1><p>{escape(table.summary(run))}</p>"
    facts = run.environment | {"started": run.started, "timing budget": f"{run.budget:g} s for each case"}
    yield "<dl>" + "".join(f"<dt>{escape(k)}</dt><dd>{escape(v)}</dd>" for k, v in facts.items()) + "</dl>"

    if changes:
        yield f"<h2>Beside the baseline</h2><p>{escape(changes.verdict)}</p>"
        yield _list(changes.regressions, "failed") + _list(changes.remarks, "faint")
        yield from map(_table, changes.tables)

    for metric in (METRICS[name] for name in run.metrics):
        yield f"<h2>{metric.title.capitalize()}</h2>"
        if not can_plot():
            yield f'<p class="faint">{escape(PLOTS_HINT)}</p>'
        elif measured := [result for result in run.results if result.figure(metric, "jit")]:
            from jaxshape.bench.chart import gain_chart

            yield gain_chart(metric, run.versions, measured)
        yield _table(table.rows(metric, run.versions, run.results))
    if not run.metrics:
        yield "<h2>Results</h2>" + _table(table.rows(None, run.versions, run.results))

    if notes := table.notes(run):
        yield "<h2>Notes</h2>" + _list(notes, "note")
    if failures := [result for result in run.results if result.details]:
        yield "<h2>Failures</h2>"
        for result in failures:
            summary = escape(f"{result.title}: {result.message}")
            yield f"<details><summary>{summary}</summary><pre>{escape(result.details)}</pre></details>"


def _list(items: list[str], kind: str) -> str:
    return f'<ul class="{kind}">' + "".join(f"<li>{escape(x)}</li>" for x in items) + "</ul>" if items else ""


def _table(rows: Iterable[table.Row]) -> str:
    lines, columns = [], 1
    for row in rows:
        tag = "th" if row.kind == "head" else "td"
        columns = max(columns, len(row.cells))
        cells = "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in (row.label, *row.cells))
        remark = "" if row.cells else f'<td colspan="{columns}">{escape(row.remark)}</td>'
        lines.append(f'<tr class="{row.kind}">{cells}{remark}</tr>')
    return '<div class="scroll"><table>' + "\n".join(lines) + "</table></div>"
