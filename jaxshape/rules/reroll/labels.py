"""Gives the same number to operations that one operation in a loop's body could stand for."""

from collections.abc import Hashable, Sequence
from typing import Any

from jax import lax

from jaxshape import compat
from jaxshape.analysis.sizes import is_static
from jaxshape.compat.loops import may_be_in_loop
from jaxshape.ir.builder import body_graph
from jaxshape.ir.graph import Node, constant_p, result_p


def offsets(node: Node) -> tuple[int, ...] | None:
    """Returns the static start of a slice, or the low padding of a pad. Trips may differ in these."""
    if node.primitive is lax.slice_p and all(stride == 1 for stride in node.strides or ()):
        return tuple(node.start_indices)
    if node.primitive is lax.pad_p and all(min(x[:2]) >= 0 and x[2] == 0 for x in node.padding_config):
        return tuple(low for low, _, _ in node.padding_config)
    return None


def is_shifting(column: Sequence[Node]) -> bool:
    """Whether these operations, which have one label, differ in their static indices."""
    return offsets(column[0]) is not None and len(set(map(offsets, column))) > 1


class Labels:
    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._known: dict[Any, int] = {}  # of nodes, types and jaxprs
        self._unrollable: set[int] = set()

    def __call__(self, node: Node) -> int:
        if node not in self._known:
            types = tuple([self._type(x.aval) for x in (node, *node.inputs)])
            if not self._unrollable.isdisjoint(types) or not may_be_in_loop(node.effects):
                self._known[node] = self._number(node)
            elif offsets(node) is not None:
                self._known[node] = self._number((node.primitive, types))
            else:
                self._known[node] = self._number((self._operation(node), types))
        return self._known[node]

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def _type(self, aval: Any) -> int:
        """Returns a number for a type. It ignores weak typing, which often differs in the first trip."""
        if aval not in self._known:
            parts = aval if type(aval) is tuple else (aval,)
            strong = tuple(x.update(weak_type=False) if compat.is_array(x) else x for x in parts)
            self._known[aval] = self._number(("type", strong))
            if any(compat.is_array(x) and (compat.is_placed(x) or not is_static(x.shape)) for x in parts):
                self._unrollable.add(self._known[aval])
        return self._known[aval]

    def _operation(self, node: Node) -> Hashable:
        if node.primitive in (constant_p, result_p):
            return node.signature
        primitive, params = node.operation
        return primitive, node.origin.context, *[(name, self._parameter(x)) for name, x in params.items()]

    def _parameter(self, value: Any) -> Hashable:
        if compat.is_jaxpr(value):
            return self._body(value)
        if isinstance(value, tuple) and value and compat.is_jaxpr(value[0]):
            return tuple(map(self._parameter, value))
        return value

    def _body(self, jaxpr: Any) -> int:
        """Returns a number for a jaxpr by what it computes, since each trip traces its branches and loops anew."""
        if jaxpr not in self._known:
            graph = body_graph(jaxpr)
            place = {node: place for place, node in enumerate((*graph.inputs, *graph.nodes))}
            steps = [(self._operation(x), *map(place.get, x.inputs)) for x in graph.nodes]
            inputs, outputs = [self._type(x.aval) for x in graph.inputs], map(place.get, graph.outputs)
            self._known[jaxpr] = self._number((tuple(inputs), tuple(steps), tuple(outputs)))
        return self._known[jaxpr]
