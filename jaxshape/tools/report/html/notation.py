"""How one operation is written as maths, given the formulas of its operands. Vectors are columns."""

import string
from collections.abc import Sequence
from dataclasses import dataclass

from markupsafe import Markup

from jaxshape.analysis.views import is_matrix_transpose
from jaxshape.ir.graph import Node
from jaxshape.ir.indexing import indexing
from jaxshape.ir.properties import ELEMENTWISE, REDUCTIONS

_SUM, _PRODUCT, _ATOM = range(3)  # how tightly a formula binds
_INFIX = {"add": ("+", _SUM), "sub": ("\N{MINUS SIGN}", _SUM), "mul": ("⊙", _PRODUCT), "div": ("/", _PRODUCT)}
_REGROUPINGS = ("broadcast_in_dim", "reshape", "squeeze")
_PICKS = ("slice", "dynamic_slice", "gather")
_TRANSPOSED = "<sup>T</sup>"



@dataclass(frozen=True)
class Formula:
    markup: Markup
    binding: int = _ATOM
    is_scalar: bool = False  # though maybe repeated over an array
    factors: tuple["Formula", ...] = ()  # if it is a product of two matrices

    def within(self, binding: int) -> Markup:
        return self.markup if self.binding >= binding else Markup("({})").format(self.markup)

    def raised(self, power: object) -> "Formula":
        base = Markup("({})").format(self.markup) if self.markup.endswith("</sup>") else self.within(_ATOM)
        return Formula(Markup("{}<sup>{}</sup>").format(base, power), is_scalar=self.is_scalar)

    @property
    def T(self) -> "Formula":
        if self.is_scalar:
            return self
        if self.factors:
            return _times(*(factor.T for factor in reversed(self.factors)))
        if self.binding == _ATOM and self.markup.endswith(_TRANSPOSED):
            return Formula(self.markup[: -len(_TRANSPOSED)])
        return self.raised("T")


def called(name: str, operands: Sequence[Formula]) -> Formula:
    if name == "inv" and len(operands) == 1:
        return operands[0].raised("\N{MINUS SIGN}1")
    return Formula(Markup("{}({})").format(name, Markup(", ").join(x.markup for x in operands)))


def shown_operands(node: Node) -> Sequence[Node]:
    """The operands that a formula shows. Indices, checks and the blocks of a long sum are left out."""
    name = node.operation[0].name
    if name == "checked":
        return node.inputs[1:2]
    if _is_summed_in_blocks(node):
        return [blocks.inputs[0] for blocks in node.inputs[0].inputs]
    return node.inputs[:1] if name in ("dynamic_slice", "gather") else node.inputs


def _is_summed_in_blocks(node: Node) -> bool:
    """Whether it is a product of matrices or vectors whose summed axis was reshaped into blocks."""
    if node.operation[0].name != "reduce_sum" or (product := node.inputs[0]).primitive.name != "dot_general":
        return False
    found = indexing(product)
    return tuple(node.operation[1]["axes"]) == (0,) and all(
        x.primitive.name == "reshape"
        and len(found.batch(side)) == 1
        and found.reduced(side) == [(at := found.batch(side)[0]) + 1]
        and x.ndim <= 3
        and x.inputs[0].shape == (*x.shape[:at], x.shape[at] * x.shape[at + 1], *x.shape[at + 2 :])
        for side, x in enumerate(product.inputs)
    )


def applied(node: Node, operands: Sequence[Formula]) -> Formula | None:
    """The formula of an operation on these operands, or None where maths would be no clearer than code."""
    primitive, params = node.operation
    name = primitive.name
    if name in ("convert_element_type", "checked"):
        return operands[0]
    if _is_summed_in_blocks(node):
        left, right = (indexing(node.inputs[0]).batch(side)[0] for side in range(2))
        return _matrix_product(operands[0], operands[1], left, right, [x.ndim for x in shown_operands(node)])
    if name in _REGROUPINGS:
        return _regrouped(node, operands[0])
    if name in _INFIX:
        sign, binding = _INFIX[name]
        sign = "·" if name == "mul" and any(x.is_scalar for x in operands) else sign
        sides = (x.within(_ATOM if binding == _PRODUCT else binding + at) for at, x in enumerate(operands))
        return Formula(Markup(f" {sign} ").join(sides), binding, all(x.is_scalar for x in operands))
    if name == "dot_general":
        return _product(node.unwrapped, *operands)
    if is_matrix_transpose(node.unwrapped):
        return operands[0].T
    if name in ("square", "integer_pow"):
        return operands[0].raised(f"{'⊙' if node.ndim == 2 else ''}{params.get('y', 2)}")
    if name == "reduce_sum":
        axes = ",".join(map(str, params["axes"])) if node.ndim else ""
        return Formula(Markup("Σ<sub>{}</sub> {}").format(axes, operands[0].within(_ATOM)), _PRODUCT)
    if name in _PICKS:
        return Formula(operands[0].within(_ATOM) + "[…]")
    if primitive in ELEMENTWISE or primitive in REDUCTIONS or name == "cholesky":
        return called(name.removeprefix("reduce_"), operands)
    return None


def _regrouped(node: Node, formula: Formula) -> Formula | None:
    """The formula of a broadcast or reshape. A vector that is laid along the rows of a matrix shows as transposed."""
    (operand,) = node.inputs
    if formula.is_scalar:
        return formula
    if node.operation[0].name == "broadcast_in_dim" and max(node.ndim, operand.ndim) <= 2:
        return formula.T if tuple(node.operation[1]["broadcast_dimensions"]) == (1,) else formula
    if [size for size in node.shape if size != 1] != [size for size in operand.shape if size != 1]:
        return None
    if max(node.ndim, operand.ndim) > 2:
        return formula if node.ndim <= operand.ndim else None
    is_row, was_row = (x.ndim == 2 and x.shape[0] == 1 for x in (node, operand))
    return formula.T if is_row != was_row else formula


def _product(node: Node, left: Formula, right: Formula) -> Formula:
    found, ranks = indexing(node), [x.ndim for x in node.inputs]
    if len(found.reduced()) == 1 and not found.batch() and max(ranks) <= 2:
        return _matrix_product(left, right, found.reduced(0)[0], found.reduced(1)[0], ranks)
    numbers, _ = found.letters()
    letters = dict(zip(dict.fromkeys([*numbers[0], *numbers[1]]), string.ascii_letters[8:], strict=False))
    first, second = ([letters[number] for number in each] for each in numbers)
    over = "".join(first[axis] for axis in found.reduced())
    indexed = Markup("{}<sub>{}</sub> {}<sub>{}</sub>").format(
        left.within(_ATOM), "".join(first), right.within(_ATOM), "".join(second)
    )
    return Formula(Markup("Σ<sub>{}</sub> {}").format(over, indexed) if over else indexed, _PRODUCT)


def _matrix_product(left: Formula, right: Formula, left_axis: int, right_axis: int, ranks: list[int]) -> Formula:
    product = _times(left if left_axis == 1 else left.T, right if right_axis == 0 else right.T)
    return product.T if ranks == [1, 2] else product


def _times(left: Formula, right: Formula) -> Formula:
    """The product of two formulas. It keeps its brackets, since their order is often all that a rewrite changes."""
    markup = Markup("\N{THIN SPACE}" * 2).join(x.within(_ATOM) for x in (left, right))
    return Formula(markup, _PRODUCT, factors=(left, right))
