"""How one operation is written as maths, given the formulas of its operands. Vectors are columns."""

import string
from collections.abc import Sequence
from dataclasses import dataclass, field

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


class NoFormulaError(Exception):
    """A value would be no clearer as maths than as code."""


@dataclass(frozen=True)
class Formula:
    """A piece of maths as HTML, with what is needed to put it inside a larger one."""

    markup: Markup
    binding: int = _ATOM
    is_scalar: bool = False  # though maybe repeated over an array
    factors: tuple["Formula", ...] = field(default=(), compare=False)  # if it is a product of two matrices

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
    """Returns the operands that a formula shows. Indices are left out."""
    return node.inputs[:1] if node.operation[0].name in _PICKS else node.inputs


def applied(node: Node, operands: Sequence[Formula]) -> Formula:
    """Returns the formula of an operation on these operands. Raises `NoFormulaError` if it has none."""
    primitive, params = node.operation
    name = primitive.name
    if name == "convert_element_type":
        return operands[0]
    if name in _REGROUPINGS and (regrouped := _regrouped(node, operands[0])):
        return regrouped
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
        return _summed(",".join(map(str, params["axes"])) if node.ndim else "", operands[0].within(_ATOM))
    if name in _PICKS:
        return Formula(operands[0].within(_ATOM) + "[…]")
    if primitive in ELEMENTWISE or primitive in REDUCTIONS or name == "cholesky":
        return called(name.removeprefix("reduce_"), operands)
    raise NoFormulaError


def _summed(indices: str, terms: Markup) -> Formula:
    return Formula(Markup("Σ<sub>{}</sub> {}").format(indices, terms), _PRODUCT)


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
    """Returns the formula of a `dot_general`: a product of matrices or vectors, or else one with written indices."""
    found, ranks = indexing(node), [x.ndim for x in node.inputs]
    if len(found.reduced()) == 1 and not found.batch() and max(ranks) <= 2:
        product = _times(left if found.reduced(0) == [1] else left.T, right if found.reduced(1) == [0] else right.T)
        return product.T if ranks == [1, 2] else product
    numbers, _ = found.letters()
    letters = dict(zip(dict.fromkeys([*numbers[0], *numbers[1]]), string.ascii_letters[8:], strict=False))
    first, second = ("".join(letters[number] for number in each) for each in numbers)
    indexed = Markup("{}<sub>{}</sub> {}<sub>{}</sub>").format(left.within(_ATOM), first, right.within(_ATOM), second)
    over = "".join(first[axis] for axis in found.reduced())
    return _summed(over, indexed) if over else Formula(indexed, _PRODUCT)


def _times(left: Formula, right: Formula) -> Formula:
    """The product of two formulas. It keeps its brackets, since their order is often all that a rewrite changes."""
    markup = Markup("\N{THIN SPACE}" * 2).join(x.within(_ATOM) for x in (left, right))
    return Formula(markup, _PRODUCT, factors=(left, right))
