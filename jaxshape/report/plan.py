"""What `plan` returns."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax

from jaxshape.ir.compat_traced import Boundary
from jaxshape.measure.measurement import format_bytes
from jaxshape.memory import planner, validator
from jaxshape.memory.program import Action, Alias, Program, Step
from jaxshape.memory.steps import Steps, split
from jaxshape.pipeline import Outcome
from jaxshape.runtime.inspection import StepRecord, records
from jaxshape.runtime.kernels import Kernels
from jaxshape.runtime.stepwise import Executable, Run

_LISTED = 12  # aliases in the text form


class Staged(NamedTuple):
    """A function, traced and rewritten for one set of shapes."""

    outcome: Outcome
    boundary: Boundary
    owners: Sequence[int | str | None]  # for each input, the position or the keyword of its argument

    def split(self) -> Steps:
        return split(self.outcome.after, self.boundary.names, self.boundary.donated)


Stager = Callable[..., tuple[Staged, list[Any]]]  # from arguments, to their program and their leaves


class Plan:
    """Which buffer each value lives in, for one set of shapes.

    Bytes are those of one device, beyond the arguments and with the results included.
    """

    def __init__(self, name: str, staged: Staged, stage: Stager) -> None:
        self._name, self._staged, self._stage = name, staged, stage
        self._program = staged.split().program
        self._placement = planner.place(self._program)
        self._kernels = Kernels(staged.boundary.compiler_options)
        validator.validate(self._program, self._placement)

    @property
    def aliases(self) -> list[Alias]:
        """Each result that takes over the buffer of an operand, in the order of the run."""
        return [alias for action in self._placement for alias in action.aliases]

    @property
    def peak_bytes(self) -> int:
        return planner.peak_bytes(self._placement)

    @property
    def lower_bound_bytes(self) -> int:
        """The least that any choice of buffers needs, for this order of steps."""
        return planner.lower_bound_bytes(self._program, self._placement)

    @property
    def unshared_bytes(self) -> int:
        """The peak if no buffer were ever reused or freed."""
        return planner.unshared_bytes(self._program)

    @property
    def donatable(self) -> tuple[int | str, ...]:
        """The positions, and then the keywords, of the arguments whose donation would lower the peak."""
        return self._donation[0]

    def validate(self, *args: Any, **kwargs: Any) -> None:
        """Raises a `ValueError` that names the alias at fault, unless the plan is safe for these arguments."""
        program = self._stage(*args, **kwargs)[0].split().program
        validator.validate(program, self._placement, figures=program == self._program)

    def steps(self, *args: Any, **kwargs: Any) -> Iterator[StepRecord]:
        """Runs the plan on these arguments, and tells of each step once it has run. Donates none of them."""
        staged, leaves = self._stage(*args, **kwargs)
        steps = staged.split()
        validator.validate(steps.program, self._placement, figures=False)
        if steps.program.values != self._program.values:
            raise ValueError("A plan belongs to its shapes, and these arguments have others. Make a plan for them.")
        executable = Executable(steps, self._placement, self._kernels)

        def start() -> Run:
            pairs = zip(leaves, staged.boundary.donated[len(staged.boundary.captured) :], strict=True)
            copies = [x.copy() if is_donated and isinstance(x, jax.Array) else x for x, is_donated in pairs]
            return Run(executable, staged.boundary, copies)

        if not any(step.has_effects for step in steps.program.steps):
            start().finish()  # so that no step's time is that of its compilation
        return records(start())

    def _schedule(self) -> list[tuple[Step, Action]]:
        return [(self._program.steps[action.step], action) for action in self._placement]

    @functools.cached_property
    def _donation(self) -> tuple[tuple[int | str, ...], int]:
        """The arguments worth donating, and the peak with them donated."""
        leaves: dict[int | str, list[str]] = {}
        for name, owner in zip(self._program.values, self._staged.owners, strict=False):  # inputs come first
            if owner is not None and self._program.values[name].role == "argument":
                leaves.setdefault(owner, []).append(name)
        candidates = _with_matching_results(self._program, leaves)
        peak = self._peak_if_donated(candidates)
        if peak >= self.peak_bytes:
            return (), self.peak_bytes
        if len(candidates) <= _LISTED:  # each trial plans again
            for owner in reversed(list(candidates)):
                others = {other: names for other, names in candidates.items() if other != owner}
                if (without := self._peak_if_donated(others)) <= peak:
                    candidates, peak = others, without
        return tuple(candidates), peak

    def _peak_if_donated(self, arguments: dict[int | str, list[str]]) -> int:
        if not arguments:
            return self.peak_bytes
        values = dict(self._program.values)
        for names in arguments.values():
            values |= {name: dataclasses.replace(values[name], role="donated") for name in names}
        return planner.peak_bytes(planner.place(dataclasses.replace(self._program, values=values)))

    def _advice(self) -> str:
        owners, peak = self._donation
        kinds = {"donate_argnums": int, "donate_argnames": str}
        given = {keyword: tuple(x for x in owners if isinstance(x, kind)) for keyword, kind in kinds.items()}
        keywords = " and ".join(f"{keyword}={chosen}" for keyword, chosen in given.items() if chosen)
        return keywords and f"Adding {keywords} would lower the peak to {format_bytes(peak)}."

    def __repr__(self) -> str:
        aliases = self.aliases
        lines = [
            f"{self._name}: {len(self._placement)} steps, {len(aliases)} results in place",
            f"  peak {format_bytes(self.peak_bytes)}, lower bound {format_bytes(self.lower_bound_bytes)}, "
            f"without sharing {format_bytes(self.unshared_bytes)}",
            *(f"  {format_bytes(alias.nbytes):>9}  {alias}" for alias in aliases[:_LISTED]),
        ]
        if len(aliases) > _LISTED:
            lines.append(f"  and {len(aliases) - _LISTED} more in .aliases")
        return "\n".join(filter(None, [*lines, self._advice()]))


def _with_matching_results(program: Program, leaves: dict[int | str, list[str]]) -> dict[int | str, list[str]]:
    """The arguments that have a result of its type for each leaf. Of any other, `jax.jit` would warn."""
    values = program.values
    free = Counter(values[name].type for name in program.outputs)
    free -= Counter(value.type for value in values.values() if value.role == "donated")
    matched = {}
    for owner, names in leaves.items():
        if (wanted := Counter(values[name].type for name in names)) <= free:
            matched[owner] = names
            free -= wanted
    return matched
