"""Whether a product may go into the terms of a sum: it must find structure there, and add no cancellation."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from jaxshape.analysis.constants import uniform_value
from jaxshape.analysis.sizes import is_static, same_shape
from jaxshape.ir.graph import Node
from jaxshape.passes.contractions.terms import Addend, Derived, Factor, Selector, Sum, Term, divided_like, may_cancel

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
    is_summed = may_cancel(term) and not any(type(x.source) is Selector for x in term.factors)
    return (len(arrays) > 1 or is_summed) and not is_dense(term) and varying >= set(term.out)


def _is_lookup(source: object) -> bool:
    return type(source) is Selector and source.stride is None


def are_apart(left: Sequence[Addend], right: Sequence[Addend]) -> bool:
    """Whether two sides of a sum never meet, or are known numbers that cannot cancel: eye - 1 / n, not 1 - eye."""
    for (a, first), (b, second) in itertools.product(left, right):
        x, y = first * _entry(a), second * _entry(b)
        if not (abs(x) + abs(y) <= _MAX_LOSS * abs(x + y) or _are_parallel(a, b) or _are_crossed(a, b)):
            return False
    return True


def _entry(term: Term) -> Any:
    """The value of its entries, or NaN if that is not one known number."""
    copies = [] if any(type(x.source) is Selector for x in term.factors) else [term.sizes[x] for x in term.summed]
    return math.prod(_number(x.source) for x in term.factors) * (math.prod(copies) if is_static(copies) else math.nan)


def _number(source: Any) -> Any:
    if type(source) is Selector:
        return 1
    node = source.node if type(source) is Derived else source
    if type(node) is not Node or not (value := uniform_value(node)):
        return math.nan
    return complex(source.compute(value) if type(source) is Derived else value)


def _are_parallel(a: Term, b: Term) -> bool:
    """Whether they lie on different diagonals of the same two axes."""
    if any(map(is_dense, (a, b))):
        return False
    a, b = divided_like(a, b), divided_like(b, a)
    first, second = _diagonals(a), _diagonals(b)
    offsets = [(first[axes], second[axes]) for axes in first.keys() & second.keys()]
    shapes = ([x.sizes[index] for index in x.out] for x in (a, b))
    return any(x != y for x, y in offsets) and same_shape(*shapes)


def _diagonals(term: Term) -> dict[tuple[int, int], int]:
    """For the pairs of axes whose places differ by a known number, that number."""
    known: dict[int | None, tuple[int | None, int]] = {index: (index, 0) for index in (None, *term.sizes)}
    for source, indices in term.factors:
        if type(source) is Selector and source.stride == 1 and type(source.start) is int:
            (root, base), (other, offset) = known[indices[0] if len(indices) > 1 else None], known[indices[-1]]
            shift = base + source.start - offset
            known = {index: (root, x + shift) if at == other else (at, x) for index, (at, x) in known.items()}
    pairs = itertools.combinations(enumerate(known[index] for index in term.out), 2)
    return {(p, q): y - x for (p, (root, x)), (q, (other, y)) in pairs if root == other}


def _are_crossed(a: Term, b: Term) -> bool:
    """As kron(x, eye) and kron(eye, y) are: each has whole blocks of entries that the other never meets."""
    first, second = ({at for at, index in enumerate(x.out) if x.out.count(index) > 1} for x in (a, b))
    spans = lambda x, places: math.prod(x.sizes[x.out[at]] for at in range(min(places)))
    has_blocks = all(0 < len(places) < len(x.out) for x, places in ((a, first), (b, second)))
    return has_blocks and spans(a, first) != spans(b, second)
