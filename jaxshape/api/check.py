"""`check=True`: compares the rewritten function with the original, and finds the rule at fault."""

import bisect
import dataclasses
import functools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import jit

from jaxshape import compat, pipeline
from jaxshape.api.wrapper import Dispatcher
from jaxshape.compat import ClosedJaxpr
from jaxshape.compat.calls import keep_p, optimized_p
from jaxshape.compat.devices import Machine
from jaxshape.compat.traced import boundary
from jaxshape.rewrite.errors import MismatchError
from jaxshape.rewrite.options import Options
from jaxshape.tools.measure.call import Call
from jaxshape.tools.measure.error import largest_difference

_NOISE_MARGIN = 8


class Compared(Dispatcher):
    """A function whose first call for each signature is compared with the original."""

    def __init__(self, jitted: Any, options: Options) -> None:
        super().__init__(jitted, options)
        self._passed: weakref.WeakSet[Any] = weakref.WeakSet()

    def prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not (compat.is_jit_disabled() or compat.is_tracing()):
            traced = self.jitted.trace(*args, **kwargs)
            if traced.jaxpr not in self._passed:
                edge, inputs = boundary(traced, self.jitted, args, kwargs)
                _FirstCallCheck(traced.jaxpr, inputs, self._options, edge.machine).run()
                self._passed.add(traced.jaxpr)


class _FirstCallCheck:
    """Compares one rewritten program with its original.

    It works on copies of refs and donates nothing, so that the real call can follow.
    """

    def __init__(self, jaxpr: ClosedJaxpr, leaves: Sequence[Any], options: Options, machine: Machine) -> None:
        self.jaxpr, self.options, self._inputs = jaxpr, options, [*jaxpr.consts, *leaves]
        (self._call,) = (eqn for eqn in jaxpr.eqns if eqn.primitive is optimized_p)
        self._body = self._call.params["call_jaxpr"]
        is_all = (self._call.invars, self._call.outvars) == (jaxpr.jaxpr.invars, jaxpr.jaxpr.outvars)
        self._machine = machine if is_all else machine._replace(layout=None)  # as when the call is lowered

    def run(self) -> None:
        outcome = pipeline.rewrite(self._body, self.options, self._machine)
        if outcome.runnable is self._body:
            return
        self._wanted = self._runner(self._body)(self._inputs)
        if (problem := self._problem(outcome.runnable)) is None:
            return
        rewrites = outcome.context.rewrites
        names = list(dict.fromkeys(rewrite.rule for rewrite in rewrites))
        count = bisect.bisect_left(range(1, len(names)), True, key=lambda n: self._fails_without(names[n:]))
        lines = ", ".join(dict.fromkeys(rewrite.source for rewrite in rewrites if rewrite.rule == names[count]))
        raise MismatchError(
            f"The rule {names[count]} changed the results, at {lines}: {problem}. "
            f"Pass disable=[{names[count]!r}] to leave it out."
        )

    def _fails_without(self, names: Sequence[str]) -> bool:
        options = dataclasses.replace(self.options, disable=self.options.disable | set(names))
        return self._problem(pipeline.rewrite(self._body, options, self._machine).rewritten) is not None

    def _problem(self, body: ClosedJaxpr) -> str | None:
        for index, (got, wanted) in enumerate(zip(self._runner(body)(self._inputs), self._wanted, strict=True)):
            difference = largest_difference(got, wanted)
            is_off = difference.error > _tolerance(wanted.dtype, self.options)
            if is_off and not self._is_rounding(index, got):
                return difference.description.replace("output 0", f"output {index}")
        return None

    def _is_rounding(self, index: int, got: Any) -> bool:
        """Whether the original's own output moves about as far when the last bits of the inputs change.

        Rounding decides the gradient of a bias in front of a batch norm, or the step count of an adaptive solver.
        """
        wanted = self._wanted[index]
        moves = (_distance(results[index], wanted) for results in self._nudged_results)
        return any(_distance(got, wanted) <= _NOISE_MARGIN * move < math.inf for move in moves)

    @functools.cached_property
    def _nudged_results(self) -> list[list[Any]]:
        run = self._runner(self._body)
        return [run([_nudged(x, steps) for x in self._inputs]) for steps in (1, 2, 3)]

    def _runner(self, body: ClosedJaxpr) -> Callable[[Sequence[Any]], list[Any]]:
        """Gives the outputs with `body` in place of the optimized call, and then the contents of the refs."""
        plain = self._call.replace(primitive=keep_p, params={"call_jaxpr": body})
        run = jit(lambda *inputs: compat.evaluate_replacing(self.jaxpr, inputs, self._call, plain))
        return lambda inputs: jax.tree.leaves(Call(run, tuple(inputs)).outcome()[0])


def _distance(a: Any, b: Any) -> float:
    """The largest difference between floats, which is not finite if a NaN differs. For others, how many differ."""
    if not jnp.issubdtype(a.dtype, jnp.inexact):
        return float(jnp.sum(a != b))
    is_same = (a == b) | (jnp.isnan(a) & jnp.isnan(b))
    return float(jnp.where(is_same, 0, jnp.abs(a - b)).max(initial=0))


def _nudged(x: Any, steps: int) -> Any:
    """`x` moved away from zero by some units in the last place.

    Ties stay ties, and types narrower than float32 do not move.
    """
    if isinstance(x, jax.Ref) or not jnp.issubdtype(dtype := jax.typeof(x).dtype, jnp.inexact):
        return x
    return x * (1 + steps * min(float(jnp.finfo(dtype).eps), 2**-23))


def _tolerance(dtype: Any, options: Options) -> float:
    """The allowed error, as a share of the largest magnitude.

    It is not zero under "exact", because XLA rounds differently when it fuses differently.
    """
    if not jnp.issubdtype(dtype, jnp.inexact):
        return 0.0
    epsilon = float(jnp.finfo(dtype).eps)
    return {"exact": epsilon**0.75, "real": epsilon**0.4, "fast": epsilon**0.25}[options.numerics]
