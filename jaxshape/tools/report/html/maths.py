"""What a line of code computes, before and after, as formulas."""

import itertools
import re
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from markupsafe import Markup

from jaxshape.analysis.solves import SOLVES, read_solve
from jaxshape.analysis.structure import identity_axes
from jaxshape.ir.checked import checked_p
from jaxshape.ir.graph import Node, ancestors, constant_p, input_p
from jaxshape.ir.origin import Origin, Source
from jaxshape.tools.report.html.listing import Diff, Listing, type_of
from jaxshape.tools.report.html.notation import Formula, NoFormulaError, applied, called, shown_operands

_MOST_NODES = 120  # that one line's formulas may read
_MOST_LETTERS = 80
_COMMA = Markup(", \N{EN SPACE}")
_WHOLE = {"inv", "trace", "diag", "_diag", "diagonal", "kron", "det", "_det", "slogdet", "_one_hot", "tril", "triu"}


class BeforeAndAfter(NamedTuple):
    before: Markup
    after: Markup
    legend: list[tuple[Markup, str]]  # each letter that is not an argument, and its type


class Formulas:
    """Writes the lines of a program as formulas, in its arguments and in the results of other lines."""

    def __init__(self, diff: Diff) -> None:
        self._listings = diff.before, diff.after
        results = {x for listing in self._listings for nodes in listing.results.values() for x in nodes}
        self._twins = {new: old for new, old in diff.twins.items() if new in results and old in results}
        self._kept = {old: old for old in self._twins.values()}
        # Only the original has whole calls, since a replacement takes over the origin of what it replaces.
        ends = {_call_around(line.node): line.node for line in diff.before.operations}
        self._calls = {node: call for call, node in ends.items() if call}

    def at(self, source: Source) -> BeforeAndAfter | None:
        """Returns the formulas of a line. None unless both give the same types from the same values, and are short."""
        sides = [listing.results[source] for listing in self._listings]
        counts = [Counter(map(type_of, nodes)) for nodes in sides]
        old, new = ([x for x in nodes if counts[0][type_of(x)] == counts[1][type_of(x)]] for nodes in sides)
        letters: dict[Hashable, tuple[Markup, str]] = {}
        try:
            before = _Writer(source, self._listings[0], self._kept, letters, self._calls).all(old)
            known = len(letters)
            after = _Writer(source, self._listings[1], self._twins, letters, {}).all(new)
        except NoFormulaError:
            return None
        gone, come = (_COMMA.join(x.markup for x in a if x not in b) for a, b in ((before, after), (after, before)))
        if len(letters) == known and all(0 < len(side.striptags()) <= _MOST_LETTERS for side in (gone, come)):
            legend = [(name, kind) for name, kind in letters.values() if kind and name in gone]
            return BeforeAndAfter(gone, come, legend)


@dataclass
class _Writer:
    """Writes the values of one line in one of the two programs. Its methods raise `NoFormulaError` if they cannot."""

    source: Source
    listing: Listing
    twins: dict[Node, Node]  # the results of lines that both programs have, each with the original's node
    letters: dict[Hashable, tuple[Markup, str]]  # the name of each value, and the type for the legend
    calls: dict[Node, Origin]  # the last node of each call such as `inv`, and that call
    written: dict[Node, Formula] = field(default_factory=dict)
    count: int = 0

    def all(self, nodes: Iterable[Node]) -> list[Formula]:
        return [self.written.get(node) or self._write(node) for node in nodes]

    def _write(self, node: Node) -> Formula:
        self.count += 1
        if self.count > _MOST_NODES or len((formula := self._formula(node)).markup.striptags()) > _MOST_LETTERS:
            raise NoFormulaError
        self.written[node] = replace(formula, is_scalar=True) if getattr(node.aval, "shape", None) == () else formula
        return self.written[node]

    def _formula(self, node: Node) -> Formula:
        if node.primitive is constant_p and not node.shape:
            return Formula(Markup.escape(self.listing.names[node]))
        if node.primitive is input_p:  # known by its name, since a rewritten body has new nodes for its inputs
            name = _variable(self.listing.names[node])
            return Formula(self.letters.setdefault((name, node.aval), (name, ""))[0])
        if _is_eye(node):
            return Formula(Markup("I"))
        if node.producer in self.twins and node.origin.source != self.source:
            value = self.twins[node.producer], node.params.get("index")
            return Formula(self.letters.setdefault(value, (self._free_name(node), type_of(node)))[0])
        if node.producer.primitive is checked_p:  # it shows as its fast form
            return self.all([node.producer.inputs[1 + node.params.get("index", 0)]])[0]
        if node.producer is not node:
            return self.all([node.producer])[0]
        if call := self.calls.get(node):
            inside = ancestors([node], lambda x: _call_around(x) is not call)
            given = dict.fromkeys(x for each in inside for x in each.inputs if x not in inside and _holds_data(x))
            return called(next(name for name in node.origin.calls if name in _WHOLE).lstrip("_"), self.all(given))
        solve = read_solve(node) if node.primitive in SOLVES else None
        if solve and solve.matrix is not None and solve.rhs.ndim <= 2 and not solve.batch_axes:
            matrix, rhs = self.all([solve.matrix, solve.rhs])
            solved = called("solve", [matrix.T if solve.is_transposed else matrix, rhs.T if solve.axis else rhs])
            return solved.T if solve.axis else solved
        return applied(node, self.all(shown_operands(node)))

    def _free_name(self, node: Node) -> Markup:
        """Returns a name for the result of another line: the variable that it is assigned to, or else a letter."""
        source = node.origin.source
        assigned = re.findall(r"^(\w+) = ", source.text) if self.listing.results[source] == [node] else []
        taken = {name for name, _ in self.letters.values()} | {_variable(x.results[0]) for x in self.listing.inputs}
        names = itertools.chain(assigned, "ABCDEFGH", (f"X{count}" for count in itertools.count(1)))
        return next(letter for letter in map(_variable, names) if letter not in taken)


def _holds_data(node: Node) -> bool:
    """Whether a value is more than a constant or an identity, which calls share with each other."""
    while node.operation[0].name == "broadcast_in_dim":
        node = node.inputs[0]
    return bool(node.inputs or node.primitive is input_p) and not _is_eye(node)


def _variable(name: str) -> Markup:
    return Markup("<var>{}</var>").format(name)


def _call_around(node: Node) -> Origin | None:
    """Returns the call around a node, if it is of a function such as `inv` that a formula shows by its name."""
    origin, call = node.origin, None
    while origin.caller is not None and origin.in_library:
        call = origin.caller if origin.callee in _WHOLE else call
        origin = origin.caller
    return call


def _is_eye(node: Node) -> bool:
    return identity_axes(node) is not None and node.ndim == 2
