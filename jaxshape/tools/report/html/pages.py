"""The pages of `explain`, `plan` and `compare`. Jinja escapes all that it is given, unless that is `Markup`."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jinja2
from markupsafe import Markup

from jaxshape import pipeline
from jaxshape.analysis.nbytes import UnknownSizeError
from jaxshape.compat.jaxprs import operation_count
from jaxshape.ir.builder import is_too_large
from jaxshape.rewrite.context import Rewrite
from jaxshape.rewrite.outcome import Outcome
from jaxshape.rewrite.rule import LEVELS
from jaxshape.stepwise import planner
from jaxshape.stepwise.steps import split
from jaxshape.system.units import format_bytes, format_number, format_seconds
from jaxshape.tools.measure.timing import Estimate, Measurement
from jaxshape.tools.report.html import charts
from jaxshape.tools.report.html.diagram import diagram
from jaxshape.tools.report.html.document import fragment
from jaxshape.tools.report.html.listing import Diff, heading, short, stretches
from jaxshape.tools.report.html.maths import Formulas
from jaxshape.tools.report.html.memory import MemoryView
from jaxshape.tools.report.html.source import excerpts
from jaxshape.tools.report.staged import Staged
from jaxshape.tools.report.text import counted

_LARGE = 1000  # operations, past which a page leaves out what takes long and tells little


class Suggestion(NamedTuple):
    """What a looser level of numerics would gain."""

    numerics: str
    seconds: float
    rewrites: list[Rewrite]


def explain_page(name: str, staged: Staged) -> str:
    outcome, context = staged.outcome, staged.outcome.context
    if is_too_large(outcome.original):
        return _render("unread.html", name=name, failure=outcome.failure)
    gains = context.gains
    is_large = operation_count(outcome.original) > _LARGE
    is_as_written = outcome.after is outcome.before or (is_large and not gains)
    graphs = [outcome.before] if is_as_written else [outcome.before, outcome.after]
    diff = Diff(graphs[0], graphs[-1], staged.boundary.names)
    declined = list(context.declined.values())
    shown, unshown = excerpts(gains, declined, Formulas(diff))
    can_retry = not (is_large or outcome.failure) and context.options.memory_limit is None
    try:
        memory = _memory(staged, with_original=not is_as_written)
    except UnknownSizeError:
        memory = {}
    return _render(
        "explain.html",
        name=name,
        platform=context.model.platform,
        numerics=context.options.numerics,
        seconds=[context.model.of_graph(graph).seconds for graph in (graphs if gains else graphs[:1])],
        gains=gains,
        failure=outcome.failure,
        tidied=Counter(rewrite.rule for rewrite in context.rewrites if rewrite.is_tidying),
        declined=declined,
        excerpts=shown,
        unshown=unshown,
        offers=list(_offers(outcome)) if can_retry else None,
        sides=_sides(diff),
        **memory,
    )


def plan_page(name: str, staged: Staged) -> str:
    program = staged.steps.program
    return _render(
        "plan.html",
        name=name,
        lower_bound=planner.lower_bound_bytes(program, staged.placement),
        unshared=planner.unshared_bytes(program),
        **_memory(staged, with_original=False),
    )


def comparison_page(
    name: str, verdict: str, sides: Sequence[Measurement], error: float, gains: Mapping[str, Estimate] | None
) -> str:
    chart = charts.comparison_chart(sides, error)
    families = Markup(charts.family_chart(gains)) if gains else None
    return _render("compare.html", name=name, verdict=verdict, chart=Markup(chart), families=families, gains=gains)


def _sides(diff: Diff) -> list[dict[str, Any]]:
    is_same = diff.after is diff.before
    listings = {"As written": diff.before} if is_same else {"Before": diff.before, "After": diff.after}
    return [{"title": title, "listing": x, "diagram": diagram(x.lines)} for title, x in listings.items()]


def _memory(staged: Staged, with_original: bool) -> dict[str, Any]:
    view = MemoryView(staged.steps.program, staged.placement)
    views = {"Planned": view}
    if with_original:
        original = split(staged.outcome.before, staged.boundary.names, staged.boundary.donated).program
        views = {"Before": MemoryView(original, planner.place(original)), "After": view}
    chart = charts.memory_chart({title: x.profile for title, x in views.items()}, view.in_place)
    return {
        "memory": view,
        "peaks": [x.peak_bytes for x in views.values()],
        "memory_chart": Markup(chart),
        "donation": staged.donation,
        "caveat": staged.on_one_device,
    }


def _offers(outcome: Outcome) -> Iterator[Suggestion]:
    """Rewrites the program again at each looser level, and tells of those that gain clearly."""
    model, options, best = outcome.context.model, outcome.context.options, outcome
    for level in LEVELS[LEVELS.index(options.numerics) + 1 :]:
        looser = dataclasses.replace(options, numerics=level, tune=False)
        other = pipeline.rewrite(outcome.original, looser, outcome.context.machine)
        costs = model.of_graph(best.after), model.of_graph(other.after)
        known = {(x.rule, x.source, x.detail) for x in best.context.rewrites}
        new = [x for x in other.context.gains if (x.rule, x.source, x.detail) not in known]
        if model.is_clear_gain(*costs):
            yield Suggestion(level, costs[1].seconds, list({(x.rule, x.source): x for x in new}.values()))
            best = other


@functools.cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    templates.filters |= {"bytes": format_bytes, "seconds": format_seconds, "number": format_number, "short": short}
    templates.filters |= {"heading": heading, "counted": counted, "stretches": stretches}
    return templates


def _render(template: str, **values: Any) -> str:
    markup, style = (_templates().get_template(name).render(values) for name in (template, "report.css"))
    return fragment(markup, style)
