"""Whether a product may go into the terms of a sum: it must find structure there, and add no cancellation."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from jaxshape.analysis.constants import uniform_value
from jaxshape.analysis.sizes import is_static
from jaxshape.ir.graph import Node
from jaxshape.passes.contractions.terms import Derived, Factor, Selector, Sum, Term, may_cancel

_MAX_LOSS = 4  # (|a| + |b|) / |a + b|, for two numbers that meet


def _arrays(term: Term) -> list[Factor]:
    return [x for x in term.factors if x.indices and type(x.source) is not Selector]


def is_dense(term: Term) -> bool:
    """Whether one of its factors has an element for each element of the result."""
    return len(set(term.out)) == len(term.out) and any(set(term.out) <= set(x.indices) for x in _arrays(term))


def is_compressed(term: Term) -> bool:
    return not is_dense(term) and not (term.summed and len(_arrays(term)) == 1)


def is_rounded(term: Term) -> bool:
    """Whether it carries rounding errors of its own size, so that adding to it cannot have been exact."""
    arrays = _arrays(term)
    if any(type(x.source) is Sum and x.source.is_distributable for x in arrays):
        return any(is_rounded(inner) for x in arrays if type(x.source) is Sum for inner in x.source.terms)
    # Copies of one rounded value are no excuse: x - mean is exact, and a variance does not feel the mean's error.
    varying = {index for source, indices in term.factors if not _is_lookup(source) for index in indices}
    return (len(arrays) > 1 or may_cancel(term)) and not is_dense(term) and varying >= set(term.out)


def _is_lookup(source: object) -> bool:
    return type(source) is Selector and source.stride is None


def are_apart(terms: Sequence[Term], signs: Sequence[int]) -> bool:
    """Whether the terms are patterns that meet in few places, and cannot cancel there: eye - 1 / n, not 1 - eye."""
    for (a, x), (b, y) in itertools.combinations(_addends(terms, signs), 2):
        are_diagonal = _is_diagonal(a) and _is_diagonal(b) and not _are_crossed(a, b)
        must_meet = are_diagonal or not (_is_sparse(a) and _is_sparse(b))
        if must_meet and not abs(x) + abs(y) <= _MAX_LOSS * abs(x + y):
            return False
    return True


def _addends(terms: Sequence[Term], signs: Sequence[Any]) -> Iterator[tuple[Term, Any]]:
    """The terms of nested sums too, each with the value of its entries: NaN if that is not one known number."""
    for term, sign in zip(terms, signs, strict=True):
        total = next((source for source, _ in term.factors if _is_pattern(source) and type(source) is Sum), None)
        copies = [] if any(type(x.source) is Selector for x in term.factors) else [term.sizes[x] for x in term.summed]
        value = math.prod(_number(source) for source, _ in term.factors if source is not total)
        value *= sign * (math.prod(copies) if is_static(copies) else math.nan)
        yield from [(term, value)] if total is None else _addends(total.terms, [value * x for x in total.signs])


def _number(source: Any) -> Any:
    if type(source) is Selector:
        return 1
    node = source.node if type(source) is Derived else source
    if type(node) is not Node or not (value := uniform_value(node)):
        return math.nan
    return complex(source.compute(value) if type(source) is Derived else value)


def _is_diagonal(term: Term) -> bool:
    return len(set(term.out)) < len(term.out)


def _are_crossed(a: Term, b: Term) -> bool:
    """As kron(x, eye) and kron(eye, y) are: each has whole blocks of entries that the other never meets."""
    first, second = ({at for at, index in enumerate(x.out) if x.out.count(index) > 1} for x in (a, b))
    spans = lambda x, places: math.prod(x.sizes[x.out[at]] for at in range(min(places)))
    has_blocks = all(len(places) < len(x.out) for x, places in ((a, first), (b, second)))
    return has_blocks and spans(a, first) != spans(b, second)


def _is_sparse(term: Term) -> bool:
    return _is_diagonal(term) or any(_is_pattern(source) for source, _ in term.factors)


def _is_pattern(source: object) -> bool:
    if type(source) is Sum:
        return source.is_distributable and are_apart(source.terms, source.signs)
    return type(source) is Selector and source.may_miss
