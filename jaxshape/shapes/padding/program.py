"""A whole program on padded arrays, and the conditions on its sizes under which that is right."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxshape import compat
from jaxshape.analysis.sizes import is_static, same_count
from jaxshape.compat import specialize
from jaxshape.compat.jaxprs import with_types_of
from jaxshape.compat.sizes import evaluate_size
from jaxshape.shapes.padding.interpreter import Padding, UnmaskableError


class MaskedProgram:
    """A program with symbolic sizes that runs on padded arrays, with masks that hide the padding."""

    def __init__(self, jaxpr: ClosedJaxpr) -> None:
        self._jaxpr = jaxpr
        self._obstacle: str | None = None  # an operation that was refused, and will be again
        contents: list[Any] = list(specialize.contents(jaxpr))
        shapes = (item.shape for item in contents if compat.is_array(item))
        self._sizes = list(dict.fromkeys(size for shape in shapes for size in shape if not is_static(size)))
        reshapes: list[Any] = [x for x in contents if isinstance(x, JaxprEqn) and x.primitive.name == "reshape"]
        pairs = ((eqn.invars[0].aval.shape, eqn.outvars[0].aval.shape) for eqn in reshapes)
        self._unproven = [pair for pair in pairs if not same_count(*pair)]

    def check(self, values: Mapping[str, int], capacities: Mapping[str, int]) -> None:
        """Refuses true sizes that the program for these capacities cannot serve."""
        if self._obstacle is not None:
            raise UnmaskableError(self._obstacle)
        for size in self._sizes:
            if evaluate_size(size, values) > evaluate_size(size, capacities):
                raise UnmaskableError(f"an array has the size {size}, which is smaller when the bucket is full")
        for source, target in self._unproven:
            surplus = math.prod(source) - math.prod(target)
            if any(evaluate_size(surplus, sizes) for sizes in (values, capacities)):
                raise UnmaskableError(f"a reshape from {source} to {target} does not fit every size in the bucket")

    def run(self, capacities: Mapping[str, int], *args: Any) -> list[Any]:
        """Returns the padded results. `args` are the padded arrays, and then a dictionary of the true sizes."""
        *arrays, extents = args
        padding = Padding(capacities, extents)
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"), with_types_of(self._jaxpr):
            try:
                results = padding.run(self._jaxpr, arrays)
            except UnmaskableError as error:
                self._obstacle = str(error)
                raise
            return [_cleaned(padding, *pair) for pair in zip(results, self._jaxpr.out_avals, strict=True)]


def _cleaned(padding: Padding, x: Any, aval: Any) -> Any:
    """Returns a result with zeros in its padding, where `jax_debug_nans` and `check` would otherwise see NaNs."""
    if not jnp.issubdtype(aval.dtype, jnp.number) and aval.dtype != bool:
        return x
    return compat.retyped(padding.mask(x, aval.shape, range(aval.ndim), 0), aval)
