"""A program before and after one rewriting."""

import functools
from dataclasses import dataclass

from jaxshape.backends.partitioning import Partitioned, partition
from jaxshape.compat import ClosedJaxpr, without_dead_code
from jaxshape.ir.export import to_jaxpr
from jaxshape.ir.graph import Graph
from jaxshape.rewrite.context import Context


@dataclass(frozen=True)
class Outcome:
    original: ClosedJaxpr
    before: Graph
    after: Graph
    context: Context
    failure: str = ""  # why the rules were given up, if they were

    @functools.cached_property
    def rewritten(self) -> ClosedJaxpr:
        """The rewritten program. Under a memory limit it has no dead code, like the form whose peak was checked."""
        if self.after is self.before:
            return self.original
        exported = to_jaxpr(self.after)
        return exported if self.context.options.memory_limit is None else without_dead_code(exported)

    @property
    def runnable(self) -> ClosedJaxpr:
        """The program that is compiled. It is the original if the rules only tidied up, which gains nothing."""
        return self.rewritten if self.context.gains else self.original

    @functools.cached_property
    def partitioned(self) -> list[Partitioned]:
        """What XLA makes of the original on several devices, and then of the program that runs, if that is another."""
        layout, model = self.context.layout, self.context.model
        assert layout is not None
        forms = [(self.original, self.before), *([(self.rewritten, self.after)] if self.context.gains else [])]
        return [partition(jaxpr, layout, model.of_graph(graph).seconds) for jaxpr, graph in forms]
