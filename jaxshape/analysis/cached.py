"""Analyses: pure functions of a node, computed once for each."""

import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from jaxshape.ir.graph import Node, ancestors

Fact = TypeVar("Fact")

_MAX_DEPTH = 40  # nested questions, far from Python's recursion limit
_asking = threading.local()


def analysis(find: Callable[[Node], Fact]) -> Callable[[Any], Fact]:
    """Caches `find` on each node. It may ask itself about operands, however deep the graph is.

    The result takes a node, or a rule's view of one.
    """

    @functools.wraps(find)
    def cached(subject: Any) -> Fact:
        node = subject if type(subject) is Node else subject.node
        if find in node.facts:
            return node.facts[find]
        depth = getattr(_asking, "depth", 0)
        _asking.depth = depth + 1
        try:
            # Deep down, answer for all the ancestors in order, so that no question has to wait for another.
            pending = ancestors([node], lambda x: find in x.facts) if depth >= _MAX_DEPTH else [node]
            for each in pending:
                each.facts[find] = find(each)
        finally:
            _asking.depth = depth
        return node.facts[find]

    return cached
