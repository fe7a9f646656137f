"""The values of small arrays that depend on no input, computed in NumPy where it provably agrees with XLA."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxshape import compat
from jaxshape.analysis.cached import analysis
from jaxshape.analysis.sizes import is_static
from jaxshape.ir.graph import Node, constant_p
from jaxshape.ir.indexing import indexing
from jaxshape.ir.properties import named, other_axes

MAX_ELEMENTS = 1024  # a larger constant costs more to compile and to load than to compute


def _broadcast(node: Node, x: Any) -> Any:
    return np.expand_dims(x, other_axes(node.ndim, node.broadcast_dimensions))


def _iota(node: Node) -> Any:
    if node.dtype.itemsize >= 4:
        return np.indices(node.shape, sparse=True)[node.dimension]


def _convert(node: Node, x: Any) -> Any:
    """Returns None for a float that an integer type cannot hold exactly, since backends convert those differently."""
    return x if x.dtype.kind != "f" or node.dtype.kind in "fb" or np.all(x.astype(node.dtype) == x) else None


def _divide(node: Node, x: Any, y: Any) -> Any:
    if node.dtype.kind == "f":
        return x / y
    return x // y if np.all(x >= 0) and np.all(y > 0) else None


def _of_integers(operation: Callable[..., Any]) -> Callable[..., Any]:
    """Restricts an evaluator to integers.

    For floats, the result depends on the order of a sum, or on which zero is taken.
    """
    return lambda node, *operands: None if node.dtype.kind == "f" else operation(node, *operands)


def _ufunc(name: str) -> Callable[..., Any]:
    return lambda node, *operands: getattr(np, name)(*operands)


_UFUNCS = {
    **{"add": "add", "sub": "subtract", "mul": "multiply", "neg": "negative", "abs": "abs", "sqrt": "sqrt"},
    **{"square": "square", "floor": "floor", "ceil": "ceil", "not": "invert"},
    **{"and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor", "eq": "equal", "ne": "not_equal"},
    **{"lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal"},
}
_EVALUATORS: dict[str, Callable[..., Any]] = {
    **{primitive: _ufunc(name) for primitive, name in _UFUNCS.items()},
    "div": _divide,
    "max": _of_integers(_ufunc("maximum")),
    "min": _of_integers(_ufunc("minimum")),
    "reduce_sum": _of_integers(lambda node, x: x.sum(tuple(node.axes), x.dtype)),
    "convert_element_type": _convert,
    "select_n": lambda node, which, *cases: (
        np.where(which, *cases[::-1]) if which.dtype == bool and len(cases) == 2 else None
    ),
    "iota": _iota,
    "broadcast_in_dim": _broadcast,
    "reshape": lambda node, x: x.reshape(node.shape) if node.dimensions is None else None,
    "squeeze": lambda node, x: x.reshape(node.shape),
    "transpose": lambda node, x: x.transpose(list(indexing(node).places())),
    "rev": lambda node, x: np.flip(x, tuple(node.dimensions)),
    "slice": lambda node, x: x[tuple(map(slice, node.start_indices, node.limit_indices, node.strides or [1] * x.ndim))],
    "concatenate": lambda node, *parts: np.concatenate(parts, node.dimension),
}
FOLDABLE = named(" ".join(_EVALUATORS))


@analysis
def known_value(node: Node) -> np.ndarray | None:
    """The value of a node, if it is small and follows from constants."""
    if node.primitive is constant_p:
        return _if_ordinary(np.asarray(node.value).astype(node.dtype)) if _is_small(node) else None
    if node.primitive not in FOLDABLE or not _is_small(node):
        return None
    operands = []
    for operand in node.inputs:
        if (value := known_value(operand)) is None:
            return None
        operands.append(value)
    with np.errstate(all="ignore"):
        result = _EVALUATORS[node.primitive.name](node, *operands)
        return None if result is None else _if_ordinary(np.broadcast_to(result, node.shape).astype(node.dtype))


@analysis
def is_counted(node: Node) -> bool:
    """Whether a known value comes from an `iota`."""
    return node.primitive.name == "iota" or any(map(is_counted, node.inputs))


def _is_small(node: Node) -> bool:
    if not compat.is_array(node.aval) or not _is_exact_in_numpy(node.dtype):
        return False
    return is_static(node.shape) and node.size <= MAX_ELEMENTS


@functools.cache
def _is_exact_in_numpy(dtype: Any) -> bool:
    """Whether NumPy computes in this type as XLA does.

    XLA may widen narrow floats, and has its own complex formulas.
    """
    return isinstance(dtype, np.dtype) and (dtype.kind in "biu" or dtype in (np.float32, np.float64))


def _if_ordinary(value: np.ndarray) -> np.ndarray | None:
    """Returns the value, or None if it holds a NaN or a subnormal number, on which backends differ."""
    if value.dtype.kind == "f" and not np.all((value == 0) | (np.abs(value) >= np.finfo(value.dtype).tiny)):
        return None
    return value
