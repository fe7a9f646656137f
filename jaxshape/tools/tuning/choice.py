"""How a tuned program departs from the one that the cost model would choose."""

from collections import Counter
from dataclasses import dataclass, replace

from jaxshape.backends.cost import Cost
from jaxshape.ir.origin import Origin
from jaxshape.rewrite.context import Context, Declined

_CLOSE = 4  # two estimates within this factor of each other may be in the wrong order
_CLOSE_UNCALIBRATED = 16


@dataclass(frozen=True)
class Choice:
    """The rules to leave out and the cost model's decisions to reverse. Any choice gives a correct program."""

    as_written: bool = False
    without: frozenset[str] = frozenset()  # rules
    overruled: frozenset[str] = frozenset()  # close calls of the cost model, which go the other way

    def __or__(self, other: "Choice") -> "Choice":
        return Choice(other.as_written, self.without | other.without, self.overruled | other.overruled)

    def __str__(self) -> str:
        if self.as_written:
            return "as written"
        changes = [f"without {rule}" for rule in sorted(self.without)]
        changes += [call.partition(":")[0] for call in sorted(self.overruled)]
        return ", ".join(changes) or "the cost model's choice"

    def impose(self, context: Context) -> None:
        """Makes a rewriting that has not begun follow this choice."""
        context.options = replace(context.options, disable=context.options.disable | self.without)
        context.model = replace(context.model, override=CloseCalls(self, context))
        if self != Choice():
            nowhere = Origin.unknown()
            context.declined["tune", nowhere] = Declined("tune", nowhere, f"timing found this faster: {self}")


class CloseCalls:
    """Records the cost model's close decisions in one rewriting, and reverses those that a `Choice` lists."""

    def __init__(self, choice: Choice, context: Context) -> None:
        self.stakes: Counter[str] = Counter()  # of each close call, in nanoseconds
        self._overruled, self._context = choice.overruled, context
        self._close = _CLOSE if context.model.is_calibrated else _CLOSE_UNCALIBRATED

    def __call__(self, before: Cost, after: Cost, is_gain: bool) -> bool:
        low, high = sorted((before.seconds, after.seconds))
        if before == after or high > self._close * low:
            return is_gain
        # Named by what it weighs, so that a call keeps its name when others change, and equal layers share one.
        sides = " -> ".join(f"{cost.flops:.4g} operations, {cost.bytes:.4g} bytes" for cost in (before, after))
        call = f"{'less' if is_gain else 'more'} {self._context.rule.name}: {sides}"
        self.stakes[call] += round(1e9 * high)
        return is_gain != (call in self._overruled)
