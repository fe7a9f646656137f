"""How one operation is written as maths, given the formulas of its operands."""

import string
from collections.abc import Sequence
from typing import NamedTuple

from markupsafe import Markup

from jaxshape.ir.graph import Node

_SUM, _PRODUCT, _ATOM = range(3)  # how tightly a formula binds
_INFIX = {"add": ("+", _SUM), "sub": ("\N{MINUS SIGN}", _SUM), "mul": ("⊙", _PRODUCT), "div": ("/", _PRODUCT)}
_SILENT = ("broadcast_in_dim", "squeeze", "convert_element_type", "copy", "result")
_PICKS = ("slice", "dynamic_slice", "gather")


class Formula(NamedTuple):
    markup: Markup
    binding: int = _ATOM

    def within(self, binding: int) -> Markup:
        return self.markup if self.binding >= binding else Markup("({})").format(self.markup)

    def raised(self, power: object) -> "Formula":
        base = self.within(_ATOM) if not self.markup.endswith("</sup>") else Markup("({})").format(self.markup)
        return Formula(Markup("{}<sup>{}</sup>").format(base, power))

    @property
    def T(self) -> "Formula":
        if self.binding == _ATOM and self.markup.endswith("<sup>T</sup>"):
            return Formula(self.markup[: -len("<sup>T</sup>")])
        return self.raised("T")


def called(name: str, operands: Sequence[Formula]) -> Formula:
    if name == "inv" and len(operands) == 1:
        return operands[0].raised("\N{MINUS SIGN}1")
    return Formula(Markup("{}({})").format(name, Markup(", ").join(x.markup for x in operands)))


def applied(node: Node, operands: Sequence[Formula]) -> Formula:
    primitive, params = node.operation
    name = primitive.name
    if name in _SILENT or (name == "reshape" and _long_sizes(node) == _long_sizes(node.inputs[0])):
        return operands[0]
    if name in _INFIX:
        sign, binding = _INFIX[name]
        sign = "·" if name == "mul" and not all(x.shape for x in node.inputs) else sign
        sides = (x.within(_ATOM if binding == _PRODUCT else binding + at) for at, x in enumerate(operands))
        return Formula(Markup(f" {sign} ").join(sides), binding)
    if name == "dot_general":
        return _product(node, operands[0], operands[1], *params["dimension_numbers"])
    if name == "transpose" and node.ndim == 2:
        return operands[0].T
    if name in ("square", "integer_pow"):
        return operands[0].raised(params.get("y", 2))
    if name == "reduce_sum":
        axes = ",".join(map(str, params["axes"])) if node.ndim else ""
        return Formula(Markup("Σ<sub>{}</sub> {}").format(axes, operands[0].within(_ATOM)), _PRODUCT)
    if name in _PICKS:
        return Formula(operands[0].within(_ATOM) + "[…]")
    return called(name.removeprefix("reduce_"), operands)


def _long_sizes(node: Node) -> list[object]:
    return [size for size in node.shape if size != 1]


def _product(
    node: Node, left: Formula, right: Formula, summed: Sequence[Sequence[int]], batch: Sequence[Sequence[int]]
) -> Formula:
    """Every product keeps its brackets, since their order is often all that changes."""
    ranks = [x.ndim for x in node.inputs]
    if len(summed[0]) == 1 and not batch[0] and max(ranks) <= 2:
        if ranks == [1, 2]:  # a vector stands on the right
            return _product_of_two(right if summed[1][0] == 1 else right.T, left)
        return _product_of_two(left if summed[0][0] == 1 else left.T, right if summed[1][0] == 0 else right.T)
    letters = iter(string.ascii_lowercase[8:] + string.ascii_lowercase[:8] + string.ascii_uppercase)
    first = [next(letters) for _ in range(ranks[0])]
    shared = {b: first[a] for pairs in (summed, batch) for a, b in zip(*pairs, strict=True)}
    second = [shared.get(axis) or next(letters) for axis in range(ranks[1])]
    over = "".join(first[axis] for axis in summed[0])
    factors = [
        Markup("{}<sub>{}</sub>").format(x.within(_ATOM), "".join(axes)) for x, axes in ((left, first), (right, second))
    ]
    return Formula((Markup("Σ<sub>{}</sub> ").format(over) if over else Markup()) + Markup(" ").join(factors), _PRODUCT)


def _product_of_two(left: Formula, right: Formula) -> Formula:
    return Formula(Markup("{}\N{THIN SPACE}\N{THIN SPACE}{}").format(left.within(_ATOM), right.within(_ATOM)), _PRODUCT)
