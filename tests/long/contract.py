"""Holds one compiled program to the limits of `numerics="real"` on each kind of data, against NumPy in float64."""

import functools
from typing import NamedTuple

import hard_data
import jax
import numpy as np
from interpreter import Interpreter
from support import equations, largest_value, primitives
from trials import replayed

import jaxshape
from jaxshape.api.transform import listeners

FACTOR, FLOOR = 10, 2e-6
_MAX_ELEMENTS = 2**21
_ROUNDINGS = 8
_NOT_IN_PRODUCTS = {"add", "add_any", "sub", "lu", "cholesky", "triangular_solve", "cumsum"}


class Verdict(NamedTuple):
    outcome: str
    detail: str = ""


class _CountingInterpreter(Interpreter):
    failed_checks = 0

    def _run_checked(self, operands, params):
        self.failed_checks += not operands[0] and operands[1].dtype != bool  # a thorough test is no fallback
        return super()._run_checked(operands, params)


class _ShakenInterpreter(Interpreter):
    """Shows near ties. It moves each product and each function that saturates, once, as another rounding would.

    It also tells on which side of `==` a value is, and whether `float32` overflows.
    """

    has_overflowed = False

    def __init__(self, share, seed):
        super().__init__(is_wide=True)
        self.moved = functools.partial(_moved, share=share, rng=np.random.default_rng(seed))

    def _apply(self, eqn, operands):
        if eqn.primitive.name == "eq" and operands[0].dtype.kind == "f":
            return operands[0] >= operands[1]
        result = super()._apply(eqn, operands)
        if eqn.primitive.name == "dot_general" and result.dtype.kind in "fc":
            self.has_overflowed |= np.abs(result).max(initial=0) > np.finfo(np.float32).max
            return self.moved([result], share=self.moved.keywords["share"] * 4)[0]  # some hundred terms are rounded
        return self.moved([result])[0] if eqn.primitive.name in ("tanh", "logistic") else result


def compiled(program):
    """A `Judge` for the program, or the reason why it does not count. Nothing is compiled without a rewrite."""
    try:
        types = program.types()
        jaxpr = jax.make_jaxpr(lambda *xs: program(*xs))(*types)
    except (TypeError, ValueError, IndexError, ArithmeticError, NotImplementedError, MemoryError):
        return "not valid in JAX"
    if largest_value(jaxpr) > _MAX_ELEMENTS:
        return "too large"
    outcomes = []
    listeners.append(outcomes.append)
    try:
        lowered = jaxshape.optimize(replayed(jaxpr), strict=True, keep_unused=True).lower(*types)
    finally:
        listeners.remove(outcomes.append)
    if not outcomes or not outcomes[-1].context.gains:
        return "unchanged"
    return Judge(program, jaxpr, outcomes[-1], lowered.compile())


class Judge:
    def __init__(self, program, jaxpr, outcome, ours):
        self.program, self.jaxpr, self.outcome, self._ours = program, jaxpr, outcome, ours
        self._plain, self._truth = jax.jit(replayed(jaxpr)), functools.partial(Interpreter(is_wide=True), jaxpr)
        self.rules = sorted({rewrite.rule for rewrite in outcome.context.gains})
        self.is_checked = "checked" in primitives(outcome.rewritten)

    def falls_back(self, kind):
        interpreter = _CountingInterpreter()
        interpreter(self.outcome.rewritten, *self.program.arguments(kind))
        return interpreter.failed_checks > 0

    def verdicts(self):
        """One for each kind of data and each result."""
        for kind in hard_data.KINDS:
            with np.errstate(all="ignore"):
                arguments = self.program.arguments(kind)
                if all(np.isfinite(x).all() for x in arguments):
                    results = zip(self._ours(*arguments), self._truth(*arguments), strict=True)
                    found = [self._verdict(arguments, at, *map(np.asarray, each)) for at, each in enumerate(results)]
                    yield from ((kind, verdict) for verdict in found)

    def _verdict(self, arguments, at, ours, truth):
        is_integer = ours.dtype.kind in "biu"
        if np.array_equal(ours, truth) if is_integer else _error(ours, truth) <= FLOOR * _error(0, truth) < np.inf:
            return Verdict("equal" if is_integer else "as accurate")  # which often spares compiling the original
        plain = np.asarray(self._plain(*arguments)[at])
        if is_integer:
            return self._of_integers(arguments, at, ours, plain, truth)
        lost = np.sum(np.isfinite(plain) & ~np.isfinite(ours))
        if not (np.isfinite(plain).all() and np.isfinite(truth).all()):
            return Verdict("not finite under jax.jit, and less so here" if lost else "not finite under jax.jit")
        if lost:
            return Verdict("FAULT", f"result {at} is no longer finite in {lost} of {ours.size} entries")
        size, error = np.abs(truth).max(initial=0), _error(ours, truth)
        if error <= FACTOR * _error(plain, truth):
            return Verdict("as accurate")
        if error <= FACTOR * np.finfo(ours.dtype).tiny:  # XLA's kernels differ in which terms they flush to zero
            return Verdict("off by the smallest normal numbers")
        if _error(plain, truth) > size / 2:
            return Verdict("no correct digit under jax.jit")
        moved = _moved(arguments, 2**-24, np.random.default_rng(0))
        if self._is_plain_product() and error <= FACTOR * _error(self._truth(*moved)[at], truth):
            return Verdict("a plain product, within its inputs' last bits")
        if error <= FACTOR * self._usual_error(arguments, at):
            return Verdict("jax.jit was lucky")
        shares = f"{error / size:.1e}, and by {_error(plain, truth) / size:.1e} under jax.jit"
        return Verdict("FAULT", f"result {at} of shape {ours.shape} and size {size:.0e} is off by {shares}")

    def _is_plain_product(self):
        on_floats = {eqn.primitive.name for eqn in equations(self.jaxpr) if any(map(_is_float, eqn.outvars))}
        return on_floats.isdisjoint(_NOT_IN_PRODUCTS)

    def _usual_error(self, arguments, at):
        """The largest of `jax.jit` on the same data times 1.001 to 1.008, which has it round otherwise at each step.

        Where a few entries decide the error, one run may land on the truth by chance.
        """
        errors = [0]
        for step in range(1, _ROUNDINGS + 1):
            scaled = [(x * (1 + step / 1000)).astype(x.dtype) if x.dtype.kind in "fc" else x for x in arguments]
            errors.append(_error(np.asarray(self._plain(*scaled)[at]), self._truth(*scaled)[at]))
        return max(filter(np.isfinite, errors))

    def _of_integers(self, arguments, at, ours, plain, truth):
        """An entry may differ only in a near tie between two values, which a small change of the inputs would turn."""
        differs = (ours != plain) & (plain == truth)
        if differs.any():
            shakers = [_ShakenInterpreter(share, seed) for seed in range(4) for share in (2**-20, -(2**-20))]
            first, *others = (x(self.jaxpr, *x.moved(arguments))[at] for x in shakers)
            if shakers[0].has_overflowed:
                return Verdict("not finite under jax.jit")
            differs &= np.all([x == first for x in others], 0)
        return Verdict("FAULT" if differs.any() else "equal", f"result {at} differs in {differs.sum()} entries")


def _is_float(variable):
    return jax.dtypes.issubdtype(variable.aval.dtype, np.inexact)


def _error(x, truth):
    return np.abs(x - truth).max(initial=0)


def _moved(arguments, share, rng):
    return [x * (1 + share * rng.uniform(-1, 1, x.shape)) if x.dtype.kind in "fc" else x for x in arguments]
