"""The interpreter over padded arrays, and what it offers the rule of each primitive."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn, Var

from jaxshape.analysis.sizes import Shape, Size
from jaxshape.compat import specialize
from jaxshape.compat.sizes import evaluate_size, size_variables
from jaxshape.compat.sources import user_frame
from jaxshape.ir.builder import node_of
from jaxshape.ir.graph import Node
from jaxshape.ir.indexing import TABLE
from jaxshape.shapes.padding.softmax import Softmaxes

ANY_IN_TABLE = "*"  # in `padded`, stands for each primitive of the index table that has no rule of its own


class UnmaskableError(Exception):
    """An operation would see the padding, and no mask is known to hide it."""


class Padding:
    """Holds each size variable's capacity, which is the size of its bucket, and the traced true size of the padded
    ones.
    """

    def __init__(self, capacities: Mapping[str, int], extents: Mapping[str, Array]) -> None:
        self.capacities = capacities
        self.callers: list[JaxprEqn] = []
        self._padded = frozenset(extents)
        self._extents = {**capacities, **extents}

    def run(self, program: specialize.Program, args: Sequence[Any]) -> list[Any]:
        softmaxes = Softmaxes(specialize.open_jaxpr(program))
        return specialize.interpret(program, args, functools.partial(self._step, softmaxes))

    def varies(self, size: Size) -> bool:
        """Whether a size differs among the calls that share a bucket."""
        return not self._padded.isdisjoint(size_variables(size))

    def capacity(self, sizes: Any) -> Any:
        """Returns a size, a shape or any other parameter with each variable at its capacity."""
        return specialize.substitute(sizes, self.capacities)

    def extent(self, size: Size) -> Any:
        """The true value of a size: traced if it varies, and an integer otherwise."""
        return evaluate_size(size, self._extents)

    def mask(self, x: Any, shape: Shape, axes: Iterable[int], fill: Any) -> Array:
        """`x`, whose true shape is `shape`, with `fill` in the padding along `axes`."""
        for axis in axes:
            if self.varies(shape[axis]):
                x = select_along(axis, positions(x.shape[axis]) < self.extent(shape[axis]), x, fill)
        return x

    def _step(self, softmaxes: Softmaxes, eqn: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        if not any(map(self.varies, specialize.symbolic_sizes(eqn))):
            return specialize.run_equation_at(self.capacities, eqn, operands)
        site = Site(self, eqn, operands, softmaxes)
        rule = _RULES.get(eqn.primitive.name, _RULES[ANY_IN_TABLE] if eqn.primitive in TABLE else None)
        if rule is None:
            site.refuse("has no rule for padded arrays")
        self.callers.append(eqn)
        results = rule(site)
        self.callers.pop()
        return results if isinstance(results, list | tuple) else [results]


@dataclasses.dataclass(frozen=True)
class Site:
    """An equation that involves a padded size, with its padded operands. Its shapes are the symbolic ones."""

    padding: Padding
    eqn: JaxprEqn
    operands: list[Any]
    softmaxes: Softmaxes

    def __getitem__(self, parameter: str) -> Any:
        return self.eqn.params[parameter]

    @functools.cached_property
    def node(self) -> Node:
        return node_of(self.eqn)

    def shape(self, operand: int = 0) -> Shape:
        return self.node.inputs[operand].shape

    def result_shape(self, result: int = 0) -> Shape:
        return self.node.avals[result].shape

    def varying(self, axes: Iterable[int] | None = None, operand: int = 0) -> list[int]:
        """Returns those of `axes`, or of all axes, along which an operand is padded."""
        shape = self.shape(operand)
        return [a for a in (range(len(shape)) if axes is None else axes) if self.padding.varies(shape[a])]

    def masked(self, axes: Iterable[int], fill: Any, operand: int = 0) -> Array:
        return self.padding.mask(self.operands[operand], self.shape(operand), axes, fill)

    def is_zero_in_padding(self, operand: int, axis: int) -> bool:
        """Whether the mask of an earlier softmax has left zeros in an operand's padding along `axis`."""
        atom = self.eqn.invars[operand]
        return isinstance(atom, Var) and self.softmaxes.zero_padded.get(atom) == axis

    def bind(self, *operands: Any, **changes: Any) -> list[Any]:
        """Runs the operation at the padded sizes, on these operands or else on its own."""
        eqn = self.eqn.replace(params={**self.eqn.params, **changes})
        return specialize.run_equation_at(self.padding.capacities, eqn, operands or self.operands)

    def refuse(self, reason: str) -> NoReturn:
        """Raises `UnmaskableError`, with the line of the nearest enclosing call that is in the user's code."""
        frames = (user_frame(eqn.source_info) for eqn in (self.eqn, *reversed(self.padding.callers)))
        where = next((f" at {frame.file_name}:{frame.start_line}" for frame in frames if frame), "")
        raise UnmaskableError(f"{self.eqn.primitive.name}{where} {reason}")


PaddingRule = Callable[[Site], Any]
_RULES: dict[str, PaddingRule] = {}


def padded(*primitives: str) -> Callable[[PaddingRule], PaddingRule]:
    """Declares how the named primitives run on padded arrays."""

    def declare(rule: PaddingRule) -> PaddingRule:
        _RULES.update(dict.fromkeys(primitives, rule))
        return rule

    return declare


def positions(count: int) -> Array:
    return lax.iota(jnp.int32, count)


def select_along(axis: int, keep: Array, x: Any, other: Any) -> Array:
    """`x` at the positions along `axis` where the vector `keep` holds, and `other` elsewhere."""
    if jnp.ndim(other) == 0:
        other = lax.full(x.shape, other, x.dtype)
    return lax.select(lax.broadcast_in_dim(keep, x.shape, (axis,)), x, other)


def take_along(axis: int, x: Any, indices: Array) -> Array:
    """`x` at a vector of positions along `axis`. A position out of bounds gives anything.

    This stands in for `dynamic_slice`, which would move a window that overhangs the capacity.
    """
    if x.size == 0 or indices.size == 0:
        return jnp.zeros((*x.shape[:axis], len(indices), *x.shape[axis + 1 :]), x.dtype)
    return jnp.take(x, indices, axis, mode="clip")
