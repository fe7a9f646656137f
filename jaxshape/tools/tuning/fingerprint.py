"""Names a program in a way that is the same in every process."""

import hashlib
import re
from collections.abc import Mapping, Set
from typing import Any

import numpy as np

from jaxshape import compat
from jaxshape.ir.builder import body_graph
from jaxshape.ir.graph import Node, constant_p


def digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def fingerprint(jaxpr: Any) -> str:
    """Returns a hash of the operations and types. Source lines and the contents of constant arrays do not count."""
    graph = body_graph(jaxpr)
    place = {node: place for place, node in enumerate((*graph.inputs, *graph.nodes))}
    steps = [(_operation(node), str(node.aval), *map(place.get, node.inputs)) for node in place]
    return digest(steps, [place[node] for node in graph.outputs])


def _operation(node: Node) -> Any:
    if node.primitive is constant_p:
        return str(np.asarray(node.value)) if isinstance(node.dtype, np.dtype) and not node.ndim else "array"
    primitive, params = node.operation
    return primitive.name, _described(params)


def _described(value: Any) -> Any:
    if compat.is_jaxpr(value):
        return fingerprint(value)
    if isinstance(value, Mapping):
        return sorted((str(key), repr(_described(x))) for key, x in value.items())
    if isinstance(value, Set):
        return sorted(repr(_described(x)) for x in value)
    if isinstance(value, tuple | list):
        return [_described(x) for x in value]
    return "function" if callable(value) and not isinstance(value, type) else re.sub(r"0x[0-9a-f]+", "", str(value))
