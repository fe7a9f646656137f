"""What `jaxshape run` prints at the end: the rewrites in all the programs that a script compiled."""

from collections import Counter, defaultdict

from jaxshape.ir.origin import Source
from jaxshape.pipeline import Outcome


class Summary:
    """Keeps text only, so that no program or constant stays alive for its sake."""

    def __init__(self) -> None:
        self._programs = self._changed = 0
        self._rules: dict[str, dict[Source, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))

    def add(self, outcome: Outcome) -> None:
        gains = [rewrite for rewrite in outcome.context.rewrites if not rewrite.is_tidying]
        self._programs += 1
        self._changed += bool(gains)
        for rewrite in gains:
            text = rewrite.rule + (f": {rewrite.detail}" if rewrite.detail else "")
            self._rules[outcome.original.jaxpr.debug_info.func_name][rewrite.source][text] += 1

    def __str__(self) -> str:
        noun = "program" if self._programs == 1 else "programs"
        lines = [f"jaxshape: rewrote {self._changed} of {self._programs} compiled {noun}"]
        for function, by_line in self._rules.items():
            lines.append(f"\n{function}")
            for source in sorted(by_line, key=lambda source: (source.file, source.line)):
                lines += [f"  {source}", f"    | {source.text}"] if source.text else [f"  {source}"]
                lines += [f"    {rule}" + (f", {n} times" if n > 1 else "") for rule, n in by_line[source].items()]
        return "\n".join(lines)
