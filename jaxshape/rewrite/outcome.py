"""A program before and after one rewriting."""

import functools
from dataclasses import dataclass

from jaxshape.analysis.partitioning import Partitioned, partition
from jaxshape.ir.compat import ClosedJaxpr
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
        return self.original if self.after is self.before else to_jaxpr(self.after)

    @property
    def runnable(self) -> ClosedJaxpr:
        """Tidying alone gains nothing, and then the program stays exactly as `jax.jit` would have it."""
        return self.rewritten if self.context.gains else self.original

    @functools.cached_property
    def partitioned(self) -> list[Partitioned]:
        """What XLA makes of the original on several devices, and then of the program that runs, if that is another."""
        layout, model = self.context.layout, self.context.model
        assert layout is not None
        forms = [(self.original, self.before), *([(self.rewritten, self.after)] if self.context.gains else [])]
        return [partition(jaxpr, layout, model.of_graph(graph).seconds) for jaxpr, graph in forms]
