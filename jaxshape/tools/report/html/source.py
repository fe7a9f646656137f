"""The user's code, with what happened at each line."""

import functools
import itertools
import linecache
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import pygments
from markupsafe import Markup
from pygments.formatters import HtmlFormatter
from pygments.lexers import PythonLexer

from jaxshape.ir.origin import Source
from jaxshape.rewrite.context import Declined, Rewrite
from jaxshape.tools.report.html.maths import BeforeAndAfter, Formulas

_ABOVE, _BELOW = 8, 3  # lines of context, within the function
_MOST_LINES = 200  # with notes; a generated program can have thousands
_MOST_LETTERS = 400
_LEXER, _FORMATTER = PythonLexer(), HtmlFormatter(nowrap=True, classprefix="py-")


@dataclass
class Remark:
    """The rewrites of one rule at one line, or its refusals for one reason."""

    rule: str
    details: dict[str, None] = field(default_factory=dict)
    count: int = 0
    saving: float = 0.0


@dataclass
class CodeLine:
    number: int
    code: Markup
    rewrites: Sequence[Remark] = ()
    declined: Sequence[Remark] = ()
    change: BeforeAndAfter | None = None


@dataclass
class Excerpt:
    source: Source
    lines: list[CodeLine]


def excerpts(
    rewrites: Sequence[Rewrite], declined: Sequence[Declined], formulas: Formulas
) -> tuple[list[Excerpt], int]:
    """The excerpts, and how many lines with notes they leave out: those that save least."""
    made: dict[Source, dict[str, Remark]] = defaultdict(dict)
    refused: dict[Source, dict[str, Remark]] = defaultdict(dict)
    firsts: dict[tuple[str, int], Source] = {}  # a line can hold several functions, such as a comprehension

    def line_of(source: Source) -> Source:
        return firsts.setdefault((source.file, source.line), source)

    for rewrite in rewrites:
        _count(made[line_of(rewrite.source)], rewrite.rule, rewrite.detail, rewrite.saving)
    for refusal in declined:
        _count(refused[line_of(refusal.source)], refusal.rule, refusal.reason, 0.0)
    ranked = sorted({**made, **refused}, key=lambda source: -sum(note.saving for note in made[source].values()))

    files: dict[str, dict[int, CodeLine]] = defaultdict(dict)
    owners: dict[tuple[str, int], Source] = {}
    for source in ranked[:_MOST_LINES]:
        lines = files[source.file]
        for number in _context(source):
            lines.setdefault(number, CodeLine(number, _highlighted(source.file, number)))
            owners.setdefault((source.file, number), source)
        line = lines[source.line]
        line.rewrites = list(made[source].values())
        line.declined = list(refused[source].values())
        line.change = formulas.at(source) if made[source] else None
    found = [Excerpt(owners[file, run[0].number], run) for file, lines in files.items() for run in _runs(lines)]
    return found, len(ranked[_MOST_LINES:])


def _count(notes: dict[str, Remark], rule: str, detail: str, saving: float) -> None:
    note = notes.setdefault(rule, Remark(rule))
    note.count += 1
    note.saving += saving
    if detail:
        note.details[detail] = None


def _runs(lines: dict[int, CodeLine]) -> Iterator[list[CodeLine]]:
    for _, run in itertools.groupby(enumerate(sorted(lines)), lambda pair: pair[1] - pair[0]):
        yield [lines[number] for _, number in run]


def _context(source: Source) -> range:
    """The line numbers to show around a line: back to its `def` if that is near, and on to the end of its block."""
    text = functools.partial(linecache.getline, source.file)
    if not text(source.line):
        return range(source.line, source.line + 1)
    heading = re.compile(rf"\s*(async )?def {re.escape(source.function.rpartition('.')[2])}\b")
    above = range(source.line, max(source.line - _ABOVE, 0), -1)
    first = next((number for number in above if heading.match(text(number))), source.line)
    indent = re.match(r"[ \t]*", text(source.line))[0] or " "  # type: ignore[index]
    below = itertools.takewhile(lambda number: text(number).startswith(indent), itertools.count(source.line + 1))
    return range(first, source.line + 1 + len(list(itertools.islice(below, _BELOW))))


def _highlighted(file: str, number: int) -> Markup:
    code = (linecache.getline(file, number) or "# The source is not at hand.").rstrip()[:_MOST_LETTERS]
    return Markup(pygments.highlight(code, _LEXER, _FORMATTER).rstrip("\n"))
