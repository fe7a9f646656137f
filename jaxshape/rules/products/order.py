"""The order in which to multiply the factors of a network, from `opt_einsum`."""

import functools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import opt_einsum

from jaxshape.analysis.structure.terms import Indices

Path = Sequence[tuple[int, ...]]  # each step takes the factors at these places out, and appends their product

_EXHAUSTIVE = 4
_ANY_NETWORK = 8  # beyond this many factors, the best order is affordable only for chains and ladders
_SPARSE_NETWORK = 20


def best_order(factors: Sequence[Indices], out: Indices, sizes: Mapping[int, float]) -> Path:
    """The pairs of factors to multiply, in turn. The order is optimal for few factors, and greedy for many."""
    if len(factors) <= 2:
        return [(0, 1)] * (len(factors) - 1)
    names: dict[int, int] = {}
    inputs = tuple(frozenset(names.setdefault(index, len(names)) for index in factor) for factor in factors)
    output = frozenset(names[index] for index in out if index in names)
    return _search(inputs, output, tuple(int(sizes[index]) for index in names))


@functools.lru_cache(maxsize=4096)
def _search(inputs: tuple[frozenset[int], ...], output: frozenset[int], sizes: tuple[int, ...]) -> Path:
    links = sum(count * (count - 1) // 2 for count in Counter(index for x in inputs for index in x).values())
    if len(inputs) <= _EXHAUSTIVE:
        # Not `paths.optimal`, which misprices a pair that it has met before with an index kept for a third factor.
        search: Callable[..., Path] = opt_einsum.paths.DynamicProgramming(search_outer=True)
    elif len(inputs) <= _ANY_NETWORK or (len(inputs) <= _SPARSE_NETWORK and links <= 1.5 * len(inputs)):
        search = opt_einsum.paths.dynamic_programming
    else:
        search = functools.partial(opt_einsum.paths.greedy, cost_fn=_growth)
    return search(list(inputs), output, dict(enumerate(sizes)))


def _growth(result: int, left: int, right: int, *_: object) -> int:
    """The cost of one step of the greedy search. Weighting the result makes matrix-vector products come first."""
    return 2 * result - left - right
