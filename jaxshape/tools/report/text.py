"""Wording that the reports and the error messages share."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from jaxshape.ir.origin import Source
from jaxshape.rewrite.context import Rewrite


def section(title: str, notes: Iterable[tuple[Source, str]]) -> Iterator[str]:
    """The notes under their source lines, in the order of those. Without notes there is no section."""
    by_line: dict[Source, Counter[str]] = defaultdict(Counter)
    for source, text in notes:
        by_line[source][text] += 1
    if by_line:
        yield f"\n{title}"
    for source in sorted(by_line, key=lambda source: (source.file, source.line)):
        yield f"  {source}" + (f"\n    | {source.text}" if source.text else "")
        yield from (f"    {text}" + (f", {n} times" if n > 1 else "") for text, n in by_line[source].items())


def described(rewrite: Rewrite) -> str:
    name = rewrite.rule + (", checked at run time" if rewrite.is_checked else "")
    return name + (f": {rewrite.detail}" if rewrite.detail else "")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
