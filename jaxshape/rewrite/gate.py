"""The gate: decides whether a rewrite that may lose time is made. In doubt, the program stays as it is written.

A rewrite must save a clear share of its region's time, and do no more work whatever the unknown sizes are. Unless
its gain is large, it must also fit in the time by which the first result may be later.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from jaxshape import compat
from jaxshape.backends.cost import Cost, CostModel, compile_seconds
from jaxshape.compat.sizes import size_variables
from jaxshape.ir.graph import Node
from jaxshape.ir.origin import Origin
from jaxshape.rewrite.context import Context
from jaxshape.rewrite.magnitudes import PRODUCTS
from jaxshape.system.units import format_seconds

DECISIVE = 4  # an estimated speed-up of this size is beyond doubt
_CALLS = 2000  # in which such a speed-up must repay its compilation
_COMPILING_A_CHECK, _COMPILING_A_TEST = 0.2, 0.04  # seconds
_KERNELS_OF_A_TEST = 4  # of the smallest kind
_REPEATED = 0.3  # of the time to compile a rewrite, if an equal one was made before. XLA shares their kernels
_LARGE_SHARE = 0.25  # of what is left of the time. Few rewrites in a row can each save so much
_FEW = 4096  # operations, as on scalars, which do not count as more work


@dataclass(frozen=True)
class Proposal:
    """The nodes that a rewrite would remove and add, and those of each side that give its results."""

    old: Collection[Node]
    new: Collection[Node]
    old_results: Sequence[Node]
    new_results: Sequence[Node]
    origin: Origin
    is_checked: bool = False
    detail: str = ""

    @property
    def tests(self) -> int:
        """About how many tests its check has: one for each new product."""
        return sum(node.primitive in PRODUCTS for node in self.new) * self.is_checked

    def costs(self, model: CostModel) -> tuple[Cost, Cost]:
        """The estimates before and after. Results are written to memory, unless they are there already."""
        return model.total(self.old, self.old_results), model.total(self.new, set(self.new_results) & set(self.new))


def passes(proposal: Proposal, context: Context) -> bool:
    """Whether the rewrite is made. It is then recorded, and otherwise the reason against it is."""
    before, after = proposal.costs(context.model)
    likeness = context.rule, before, after
    saving = context.runs * (before.seconds - after.seconds)
    delay = _delay(proposal) * (_REPEATED if likeness in context.compiled else 1) - saving
    is_decisive = before.seconds > DECISIVE * after.seconds and _CALLS * saving > delay
    is_large = is_decisive or saving > _LARGE_SHARE * context.program_seconds
    if not (reason := objection(proposal, context.model)) and not is_large and delay > max(context.spare_seconds, 0):
        reason = f"it gains little, and would delay the first result by an estimated {format_seconds(delay)}"
    if reason:
        context.decline(proposal.origin, reason)
        return False
    context.compiled, context.spare_seconds = context.compiled | {likeness}, context.spare_seconds - delay
    context.record(proposal.origin, before, after, proposal.detail, proposal.is_checked)
    return True


def objection(proposal: Proposal, model: CostModel) -> str | None:
    """Why the rewritten program might not run faster, or None."""
    before, after = proposal.costs(model)
    if proposal.is_checked:
        after += model.check(proposal.new_results) + model.kernel(0, 0, kernels=_KERNELS_OF_A_TEST * proposal.tests)
    if not model.is_clear_gain(before, after):
        times = f"{format_seconds(after.seconds)} against {format_seconds(before.seconds)} as written"
        return f"no clear gain: an estimated {times}"
    for corner in _corners(model, [*proposal.old, *proposal.new]):
        if corner.total(proposal.new).flops > corner.total(proposal.old).flops + _FEW:
            return "no clear gain: it depends on sizes that are not known"


def _delay(proposal: Proposal) -> float:
    """The seconds that the rewrite adds to compilation. A check keeps the old nodes, as its fallback."""
    if not proposal.is_checked:
        return compile_seconds(proposal.new) - compile_seconds(proposal.old)
    tests = proposal.tests + len(proposal.new_results)
    return compile_seconds(proposal.new) + _COMPILING_A_CHECK + tests * _COMPILING_A_TEST


def _corners(model: CostModel, nodes: Iterable[Node]) -> list[CostModel]:
    """Copies of the model in which one symbolic size is 1, or all but one are, or all are."""
    avals = (aval for node in nodes for x in (node, *node.inputs) for aval in x.avals if compat.is_array(aval))
    sizes = {size for aval in avals for size in aval.shape if type(size) is not int}
    names = frozenset().union(*map(size_variables, sizes))
    choices = {small for name in names for small in (frozenset([name]), names - {name}, names)}
    return [replace(model, sizes=dict.fromkeys(small, 1)) for small in choices if small]
