"""What a page shows of a plan."""

from dataclasses import dataclass

from jaxshape.stepwise.planner import peak_bytes
from jaxshape.stepwise.program import Placement, Program, Step, StoredValue


@dataclass(frozen=True)
class Buffer:
    """The values that live in one buffer, in turn. An argument has no step."""

    tenants: list[tuple[str, StoredValue, Step | None]]

    @property
    def nbytes(self) -> int:
        return self.tenants[0][1].nbytes


class MemoryView:
    def __init__(self, program: Program, placement: Placement) -> None:
        self._program, self._placement = program, placement
        self._makers = {name: step for step in program.steps for name in step.results}
        self.profile = [action.peak_bytes for action in placement]
        self.in_place = [place for place, action in enumerate(placement) if action.aliases]
        self.peak_bytes = peak_bytes(placement)
        self.peak_place = max(range(len(placement)), key=self.profile.__getitem__, default=-1)

    @property
    def peak_step(self) -> Step:
        return self._program.steps[self._placement[self.peak_place].step]

    def alive_at_peak(self) -> list[Buffer]:
        """The computed values, the largest first."""
        alive: dict[str, None] = {}
        for place, action in enumerate(self._placement[: self.peak_place + 1]):
            alive |= dict.fromkeys(self._program.steps[action.step].results)
            for name in (*(x.operand for x in action.aliases), *(action.frees if place < self.peak_place else ())):
                alive.pop(name, None)
        return self._buffers([[name] for name in alive])

    def shared(self) -> list[Buffer]:
        chains: dict[str, list[str]] = {}  # by their latest value
        for alias in (alias for action in self._placement for alias in action.aliases):
            chains[alias.result] = chains.pop(alias.operand, [alias.operand])
            chains[alias.result].append(alias.result)
        return self._buffers(list(chains.values()))

    def _buffers(self, chains: list[list[str]]) -> list[Buffer]:
        values = self._program.values
        buffers = [Buffer([(name, values[name], self._makers.get(name)) for name in chain]) for chain in chains]
        return sorted(buffers, key=lambda buffer: -buffer.nbytes)
