"""A function that is traced and rewritten for one set of shapes."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from jaxshape.ir.builder import is_too_large
from jaxshape.ir.compat_traced import Boundary
from jaxshape.memory.donation import Donation, Owner, worth_donating
from jaxshape.memory.planner import peak_bytes, place
from jaxshape.memory.program import Placement
from jaxshape.memory.steps import Steps, split
from jaxshape.memory.validator import validate
from jaxshape.pipeline import Outcome


@dataclass(frozen=True)
class Staged:
    outcome: Outcome
    boundary: Boundary
    owners: Sequence[Owner | None]  # of each input

    @functools.cached_property
    def steps(self) -> Steps:
        if is_too_large(self.outcome.original):
            raise ValueError(f"The function cannot be planned, because {self.outcome.failure}. Plan a part of it.")
        return split(self.outcome.after, self.boundary.names, self.boundary.donated)

    @functools.cached_property
    def placement(self) -> Placement:
        placement = place(self.steps.program)
        validate(self.steps.program, placement)
        return placement

    @functools.cached_property
    def donation(self) -> Donation:
        return worth_donating(self.steps.program, self.owners, peak_bytes(self.placement))


Stager = Callable[..., tuple[Staged, list[Any]]]  # from arguments, to their program and their leaves
