"""Arrays that equal their transposes by construction, or the negatives of those."""

from typing import Any, NamedTuple

from jax import lax

from jaxshape.analysis.cached import analysis
from jaxshape.analysis.constants import uniform_value
from jaxshape.analysis.sizes import known_equal
from jaxshape.analysis.structure import mask_of
from jaxshape.analysis.views import is_numeric, squared_operand, varying_axes, viewed
from jaxshape.ir.graph import Node
from jaxshape.ir.indexing import indexing
from jaxshape.ir.properties import ELEMENTWISE, named

_COMMUTATIVE = named("add mul max min eq ne and or xor")
_EVEN = named("abs cos cosh")
_ODD = named("neg round sign sin sinh tan tanh asin asinh atan atanh erf cbrt")
_TELL_ZEROS_APART = named("atan2 atan2pi digamma eq_to le_to lt_to nextafter polygamma pow rsqrt")


class Symmetry(NamedTuple):
    """Swapping the two `axes` of an array multiplies it by `sign`."""

    axes: frozenset[int]
    sign: int = 1
    has_unequal_zeros: bool = False  # 0.0 may face -0.0: where `dx` is 0, the symmetric `dx * dy` has the sign of `dy`


@analysis
def symmetry_of(node: Node) -> Symmetry | None:
    """The two axes in which the array is symmetric or antisymmetric. None if none are known."""
    if not is_numeric(node) or len(set(node.shape)) == node.ndim:  # no two axes are as long
        return None
    found = _of_mask(node) or _with_own_transpose(node) or _of_operands(node)
    return found if found and known_equal(*(node.shape[axis] for axis in found.axes)) else None


def _of_mask(node: Node) -> Symmetry | None:
    mask = mask_of(node)
    is_even = mask and not mask.offset and (1 in mask.signs) == (-1 in mask.signs)
    return Symmetry(frozenset(mask.slopes)) if mask and is_even and sorted(mask.slopes.values()) == [-1, 1] else None


def _with_own_transpose(node: Node) -> Symmetry | None:
    """The symmetry of an operation on an array and its own transpose, such as `a + a.T` or `x[:, None] - x`."""
    if node.primitive not in _COMMUTATIVE and node.primitive is not lax.sub_p:
        return None
    (left, here), (right, there) = map(_source, node.inputs)
    if left != right:
        return None
    exchanges = {frozenset([here[axis], there[axis]]) for axis in here if here[axis] != there[axis]}
    if len(exchanges) != 1:
        return None
    is_difference = node.primitive is lax.sub_p
    return Symmetry(exchanges.pop(), -1 if is_difference else 1, has_unequal_zeros=is_difference)


def _source(node: Node) -> tuple[Any, dict[int, int]]:
    """The array behind a view, and where its axes go. An iota is known by its length, whichever axis it is on."""
    source, places = viewed(node)
    if source.primitive is lax.iota_p and source.dimension in places:
        return source.shape[source.dimension], {0: places[source.dimension]}
    return source, places


def _of_operands(node: Node) -> Symmetry | None:
    if node.primitive in ELEMENTWISE:
        return _entry_by_entry(node)
    is_move = node.primitive in (lax.broadcast_in_dim_p, lax.transpose_p, lax.reduce_sum_p)
    places = indexing(node).places() if is_move else None
    if places and (symmetry := symmetry_of(node.inputs[0])) and symmetry.axes <= places.keys():
        return symmetry._replace(axes=frozenset(places[axis] for axis in symmetry.axes))
    return None


def _entry_by_entry(node: Node) -> Symmetry | None:
    """The symmetry of an elementwise operation whose operands are all symmetric or antisymmetric in the same axes."""
    axes = next((symmetry.axes for symmetry in map(symmetry_of, node.inputs) if symmetry), None)
    if axes is None or node.dtype.kind == "c":  # complex functions have branch cuts
        return None
    symmetries = {}
    for operand in node.inputs:
        symmetry = symmetry_of(operand) if varying_axes(operand) & axes else Symmetry(axes)
        if not symmetry or symmetry.axes != axes:
            return None
        symmetries[operand] = symmetry
    is_even_power = squared_operand(node) or (node.primitive is lax.integer_pow_p and node.y % 2 == 0)
    is_even = is_even_power or node.primitive in _EVEN
    sign = 1 if is_even else _sign(node, [symmetries[x].sign for x in node.inputs])
    if not sign or (not is_even and any(symmetries[x].has_unequal_zeros for x in _told_apart(node))):
        return None
    has_unequal_zeros = not is_even and any(x.has_unequal_zeros for x in symmetries.values())
    return Symmetry(axes, sign, has_unequal_zeros)


def _sign(node: Node, signs: list[int]) -> int | None:
    """The sign of the result's symmetry, from those of the operands. None if it has none. Not for even functions."""
    primitive = node.primitive
    if -1 not in signs:
        return 1
    if node.dtype.kind in "biu":  # an integer may wrap around, and be its own negative
        return None
    if primitive in (lax.mul_p, lax.div_p):
        return signs[0] * signs[1]
    if primitive is lax.select_n_p:
        is_odd = all(sign == -1 or uniform_value(x) == 0 for x, sign in zip(node.inputs[1:], signs[1:], strict=True))
        return -1 if is_odd and signs[0] == 1 else None
    is_linear = primitive in (lax.add_p, lax.sub_p) and 1 not in signs
    return -1 if is_linear or primitive in _ODD or primitive is lax.integer_pow_p else None


def _told_apart(node: Node) -> tuple[Node, ...]:
    """The operands for which 0.0 and -0.0 give different results, as a divisor's do."""
    if node.primitive is lax.div_p:
        return node.inputs[1:]
    is_reciprocal = node.primitive is lax.integer_pow_p and node.y < 0
    return node.inputs if is_reciprocal or node.primitive in _TELL_ZEROS_APART else ()
