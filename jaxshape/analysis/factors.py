"""An array as a product of others that vary along fewer axes, such as the two vectors of an outer product."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxshape.analysis.constants import uniform_value
from jaxshape.analysis.structure import kept_axes, long_axes, varying_axes
from jaxshape.ir.graph import Node
from jaxshape.ir.properties import ELEMENTWISE, other_axes

_MAX_STEPS = 32  # which keeps the work linear, however much the factors share


class Factor(NamedTuple):
    node: Node
    places: dict[int, int]  # in the product, of its axes. Those of size 1 may lack one
    flipped: frozenset[int] = frozenset()  # the places along which it is reversed
    is_inverted: bool = False  # it divides, or as a mask is negated

    @classmethod
    def whole(cls, node: Node) -> "Factor":
        return cls(node, {axis: axis for axis in long_axes(node)})

    @property
    def axes(self) -> frozenset[int]:
        """Those of the product along which it varies."""
        return frozenset(self.places[axis] for axis in varying_axes(self.node))


def factors(product: Factor, is_mask: Callable[[Node], bool] = lambda _: False) -> list[Factor]:
    """A choice between an array and zero counts as a product with its condition, if that `is_mask`."""
    pending, found = [product], []
    for _ in range(_MAX_STEPS):
        if pending:
            factor = pending.pop()
            parts = _parts(factor, is_mask) if len(factor.axes) > 1 else []
            pending += parts
            found += [] if parts else [factor]
    return found + pending


def product_of(some: Iterable[Factor], value: Any, rank: int, dtype: Any) -> Array:
    """For a rule, which passes any of its values. An axis along which no factor varies has size 1."""
    result = jnp.ones((1,) * rank, dtype)
    for factor in some:
        varying = sorted(varying_axes(factor.node), key=factor.places.__getitem__)
        x = value.view(factor.node).astype(dtype)
        x = lax.slice(x, (0,) * x.ndim, [size if axis in varying else 1 for axis, size in enumerate(x.shape)])
        x = lax.transpose(x, [*varying, *other_axes(x.ndim, varying)])
        sizes = dict(zip(sorted(factor.axes), x.shape, strict=False))
        x = lax.rev(x.reshape([sizes.get(place, 1) for place in range(rank)]), sorted(factor.flipped))
        result = result / x if factor.is_inverted else result * x
    return result


def _parts(factor: Factor, is_mask: Callable[[Node], bool]) -> list[Factor]:
    node, primitive = factor.node, factor.node.primitive

    def operand(x: Node, carried: dict[int, int] | None = None) -> Factor:
        moves = Factor.whole(x).places if carried is None else carried
        return factor._replace(node=x, places={axis: factor.places[place] for axis, place in moves.items()})

    if (carried := kept_axes(node)) is not None:
        return [operand(node.inputs[0], carried)]
    if primitive is lax.rev_p:
        flipped = {factor.places[axis] for axis in node.dimensions if axis in factor.places}
        return [operand(node.inputs[0])._replace(flipped=factor.flipped ^ flipped)]
    if factor.is_inverted or primitive not in ELEMENTWISE or node.inputs[-1].dtype != node.dtype:
        return []
    if primitive is lax.mul_p:
        return list(map(operand, node.inputs))
    if primitive is lax.div_p and node.dtype.kind == "f":
        return [operand(node.inputs[0]), operand(node.inputs[1])._replace(is_inverted=True)]
    if primitive is lax.select_n_p and node.inputs[0].dtype == bool and is_mask(node.inputs[0]):
        mask, if_false, if_true = map(operand, node.inputs)
        if uniform_value(if_false.node) == 0:
            return [mask, if_true]
        if uniform_value(if_true.node) == 0:
            return [mask._replace(is_inverted=True), if_false]
    return []
