"""What `jaxshape run` prints at the end: the rewrites in all the programs that a script compiled."""

from collections import Counter, defaultdict

from jaxshape.ir.origin import Source
from jaxshape.rewrite.outcome import Outcome
from jaxshape.tools.report.text import counted, described, section


class Summary:
    """What `jaxshape run` prints at the end. It keeps only text, so that no program or constant stays alive."""

    def __init__(self) -> None:
        self._programs = self._changed = 0
        self._notes: dict[str, Counter[tuple[Source, str]]] = defaultdict(Counter)  # by function

    def add(self, outcome: Outcome) -> None:
        gains = outcome.context.gains
        self._programs += 1
        self._changed += bool(gains)
        self._notes[outcome.original.jaxpr.debug_info.func_name].update((x.source, described(x)) for x in gains)

    def __str__(self) -> str:
        heading = f"jaxshape: rewrote {self._changed} of {counted(self._programs, 'compiled program')}"
        return "\n".join([heading, *(x for name, seen in self._notes.items() for x in section(name, seen.elements()))])
