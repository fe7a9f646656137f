"""What the rules that choose a lowering for the CPU backend have in common."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from jaxshape import compat
from jaxshape.backends.crossovers import crossovers_for
from jaxshape.compat import Primitive
from jaxshape.ir.graph import Node
from jaxshape.rewrite.context import Context
from jaxshape.rewrite.rule import Rule, rule

Limits = Mapping[str, float]


def is_local_and_sized(node: Node, context: Context) -> bool:
    """Whether a node runs on one device, with known and nonzero sizes. The crossovers were measured only for those."""
    if context.is_partitioned:
        return False
    avals = [aval for x in (node, *node.inputs) for aval in x.avals]
    return all(compat.is_array(x) and all(type(size) is int and size > 0 for size in x.shape) for x in avals)


def cpu_lowering(
    *primitives: Primitive | Iterable[Primitive], **declaration: Any
) -> Callable[[Callable[[Any, Limits], Any]], Rule]:
    """Declares `function(node, limits)` as a rule, where `limits` are the crossovers for this JAX version."""

    def declare(function: Callable[[Any, Limits], Any]) -> Rule:
        @functools.wraps(function)
        def guarded(node: Any) -> Any:
            if is_local_and_sized(node.node, node.context):
                return function(node, crossovers_for(node.context.model.platform))

        return rule(*primitives, stage="lowering", platforms=["cpu"], **declaration)(guarded)

    return declare
