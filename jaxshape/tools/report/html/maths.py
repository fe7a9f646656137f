"""What a line of code computes, before and after, as formulas."""

import functools
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from markupsafe import Markup

from jaxshape.analysis.solves import SOLVES, read_solve
from jaxshape.analysis.structure import identity_axes
from jaxshape.ir.graph import Node, ancestors, constant_p, input_p, result_p
from jaxshape.ir.origin import Origin, Source
from jaxshape.tools.report.html.listing import Diff, Listing, type_of
from jaxshape.tools.report.html.notation import Formula, applied, called, shown_operands

_MOST_NODES = 120  # that one line's formulas may read
_MOST_LETTERS = 80
_COMMA = Markup(", \N{EN SPACE}")
_WHOLE = {"inv", "trace", "diag", "_diag", "diagonal", "kron", "det", "_det", "slogdet", "_one_hot", "tril", "triu"}


class BeforeAndAfter(NamedTuple):
    before: Markup
    after: Markup
    legend: list[tuple[Markup, str]]  # each letter that is not an argument, and its type


class Formulas:
    def __init__(self, diff: Diff) -> None:
        self._diff = diff

    @functools.cached_property
    def _calls(self) -> dict[Node, Origin]:
        """For the last node of each call such as `inv`, that call.

        Only the original has them, as rewrites take over origins.
        """
        ends = {_call_around(line.node): line.node for line in self._diff.before.operations}
        return {node: call for call, node in ends.items() if call}

    @functools.cached_property
    def _unchanged(self) -> dict[Node, Node]:
        return {node: node for node in self._diff.equals.values()}

    def at(self, source: Source) -> BeforeAndAfter | None:
        """The formulas of a source line before and after.

        None unless both give the same types from the same values, and are short.
        """
        sides = [listing.handed_on[source] for listing in (self._diff.before, self._diff.after)]
        counts = [Counter(map(type_of, nodes)) for nodes in sides]
        old, new = ([x for x in nodes if counts[0][type_of(x)] == counts[1][type_of(x)]] for nodes in sides)
        diff, letters = self._diff, dict[Node, Markup]()
        before = _Writer(source, diff.before, self._unchanged, letters, self._calls).write(old)
        known = len(letters)
        after = _Writer(source, diff.after, diff.equals, letters, {}).write(new)
        if len(letters) > known or not before or not after:
            return None
        gone, come = (
            _COMMA.join(x for x in one if x not in other) for one, other in ((before, after), (after, before))
        )
        if not all(0 < len(side.striptags()) <= _MOST_LETTERS for side in (gone, come)):
            return None
        legend = [
            (letter, type_of(x)) for x, letter in letters.items() if x.primitive is not input_p and letter in gone
        ]
        return BeforeAndAfter(gone, come, legend)


class _Writer:
    """Writes values as formulas in the arguments, and in those values of other lines that no rewrite has touched."""

    def __init__(
        self,
        source: Source,
        listing: Listing,
        twins: dict[Node, Node],
        letters: dict[Node, Markup],
        calls: dict[Node, Origin],
    ) -> None:
        self._source, self._listing, self._twins, self._letters = source, listing, twins, letters
        self._calls = calls
        self._written: dict[Node, Formula | None] = {}

    def write(self, roots: Sequence[Node]) -> list[Markup]:
        count = 0

        def stops(node: Node) -> bool:
            nonlocal count
            count += 1
            return count > _MOST_NODES or self._is_leaf(node)

        nodes = ancestors(roots, stops, shown_operands)
        if count > _MOST_NODES:
            return []
        for node in nodes:
            formula = self._formula(node)
            is_short = formula and len(formula.markup.striptags()) <= _MOST_LETTERS
            self._written[node] = formula if is_short else None
        written = self._all(roots)
        return [formula.markup for formula in written or ()]

    def _all(self, nodes: Iterable[Node]) -> list[Formula] | None:
        """The formulas of the nodes, or None if one has none."""
        formulas = []
        for node in nodes:
            if (formula := self._written[node] if node in self._written else self._leaf(node)) is None:
                return None
            formulas.append(replace(formula, is_scalar=True) if getattr(node.aval, "shape", None) == () else formula)
        return formulas

    def _is_leaf(self, node: Node) -> bool:
        is_given = node.primitive in (input_p, constant_p)
        return is_given or (node.producer in self._twins and node.origin.source != self._source and not _is_eye(node))

    def _leaf(self, node: Node) -> Formula | None:
        if node.primitive is constant_p:
            return None if node.shape else Formula(Markup.escape(self._listing.names[node]))
        old = self._twins.get(node.producer, node)
        if node.primitive is input_p and node not in self._twins:
            name = self._listing.names[node]  # a body's input, which a rewritten body has anew
            old = next((x for x in self._letters if x.aval == node.aval and self._letters[x] == _variable(name)), old)
        if old not in self._letters:
            self._letters[old] = self._name(node)
        return Formula(self._letters[old])

    def _name(self, node: Node) -> Markup:
        """The name of a value in a formula: that of its argument or its variable, or else a free letter."""
        if node.primitive is input_p:
            return _variable(self._listing.names[node])
        source = node.origin.source
        assigned = re.findall(r"^(\w+) = ", source.text) if self._listing.handed_on[source] == [node] else []
        taken = {*self._letters.values(), *(_variable(x.results[0]) for x in self._listing.inputs)}
        names = itertools.chain(assigned, "ABCDEFGH", (f"X{count}" for count in itertools.count(1)))
        return next(letter for letter in map(_variable, names) if letter not in taken)

    def _formula(self, node: Node) -> Formula | None:
        if _is_eye(node):
            return Formula(Markup("I"))
        if node.primitive is result_p:
            return self._written.get(node.producer)
        if call := self._calls.get(node):
            inside = ancestors([node], lambda x: _call_around(x) is not call)
            given = dict.fromkeys(x for each in inside for x in each.inputs if x not in inside and _holds_data(x))
            operands = self._all(given)
            return called(_callee(node), operands) if operands else None
        solve = read_solve(node) if node.primitive in SOLVES else None
        if solve and solve.matrix is not None and solve.rhs.ndim <= 2 and not solve.batch_axes:
            if not (operands := self._all([solve.matrix, solve.rhs])):
                return None
            matrix, rhs = operands
            solved = called("solve", [matrix.T if solve.is_transposed else matrix, rhs.T if solve.axis else rhs])
            return solved.T if solve.axis else solved
        operands = self._all(shown_operands(node))
        return applied(node, operands) if operands else None


def _holds_data(node: Node) -> bool:
    """Whether a value is more than a constant or an identity, which calls share with each other."""
    while node.operation[0].name == "broadcast_in_dim":
        node = node.inputs[0]
    return bool(node.inputs or node.primitive is input_p) and not _is_eye(node)


def _variable(name: str) -> Markup:
    return Markup("<var>{}</var>").format(name)


def _call_around(node: Node) -> Origin | None:
    """The call, of a function such as `inv`, that reads better whole than as its operations."""
    origin, call = node.origin, None
    while origin.caller is not None and origin.in_library:
        call = origin.caller if origin.callee in _WHOLE else call
        origin = origin.caller
    return call


def _callee(node: Node) -> str:
    return next(name for name in node.origin.calls if name in _WHOLE).lstrip("_")


def _is_eye(node: Node) -> bool:
    return identity_axes(node) is not None and node.ndim == 2
