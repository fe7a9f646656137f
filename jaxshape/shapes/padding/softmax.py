"""A softmax along a padded axis needs one mask, not three. Each mask costs a pass over the attention scores.

With -inf in the padding of `x`, the padding of `e = exp(x - max(x))` is 0, and so is that of `e / sum(e)`.
The one exception is a row whose maximum is -inf or NaN, or whose sum is NaN, and there every true element is
NaN too. So a sum or a contraction along the axis comes out the same with or without a further mask.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from jaxshape.analysis.sizes import known_positive
from jaxshape.ir.builder import node_of
from jaxshape.ir.indexing import indexing

_HAVE_INFINITY = (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64)


class Softmaxes:
    """The softmaxes among the equations of a jaxpr, each with its axis."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        self._producers = {eqn.outvars[0]: eqn for eqn in jaxpr.eqns if len(eqn.outvars) == 1}
        self.shifted: dict[Any, int] = {}  # x - max(x), for which x must be masked
        self.zero_padded: dict[Any, int] = {}  # what then needs no mask to be summed
        for result, eqn in self._producers.items():
            if eqn.invars and not isinstance(eqn.invars[0], Literal):
                self._visit(eqn, eqn.invars[0], result)

    def _visit(self, eqn: JaxprEqn, operand: Any, result: Any) -> None:
        name, axis = eqn.primitive.name, self.zero_padded.get(operand)
        if getattr(result.aval, "dtype", None) not in _HAVE_INFINITY:
            return
        if name == "sub" and (along := self._axis_of_statistic(eqn.invars[1], "reduce_max", operand)) is not None:
            self.shifted[result] = along
        elif name == "exp" and operand in self.shifted:
            self.zero_padded[result] = self.shifted[operand]
        elif axis is None:
            return
        elif name == "transpose":
            self.zero_padded[result] = indexing(node_of(eqn)).places()[axis]
        elif name == "convert_element_type" or (
            name == "div" and self._axis_of_statistic(eqn.invars[1], "reduce_sum", operand) == axis
        ):
            self.zero_padded[result] = axis

    def _axis_of_statistic(self, atom: Any, reduction: str, x: Any) -> int | None:
        """The axis, if `atom` is that reduction of `x` along one axis, and is lined up with `x` again."""
        spread = self._producer(atom, "broadcast_in_dim")
        if spread is None:
            return None
        statistic = spread.invars[0]
        if (start := self._producer(statistic, "max")) and _is_minus_infinity(start.invars[0]):
            statistic = start.invars[1]
        reduced = self._producer(statistic, reduction)
        if reduced is None or reduced.invars[0] is not x or len(reduced.params["axes"]) != 1:
            return None
        (axis,) = reduced.params["axes"]
        shape = x.aval.shape  # type: ignore[attr-defined]
        is_lined_up = list(spread.params["broadcast_dimensions"]) == [a for a in range(len(shape)) if a != axis]
        return axis if is_lined_up and known_positive(shape[axis]) else None

    def _producer(self, atom: Any, name: str) -> JaxprEqn | None:
        eqn = None if isinstance(atom, Literal) else self._producers.get(atom)
        return eqn if eqn is not None and eqn.primitive.name == name else None


def _is_minus_infinity(atom: Any) -> bool:
    return isinstance(atom, Literal) and bool(np.all(np.asarray(atom.val) == -np.inf))
