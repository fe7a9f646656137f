"""Notices when Python code takes two symbolic sizes to differ, without proof.

JAX answers `n == 1` with False and `bool(n % 2)` with True, since it needs equality for hashing. It has no hook
for these answers, so its class of sizes gets watching methods for as long as a function is being traced.
"""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, FrameType
from typing import Any

from jaxshape.compat.private import SymbolicSize, is_constant_dim
from jaxshape.compat.sizes import evaluate_size, size_variables
from jaxshape.compat.specialize import symbolic_sizes

_Size: Any = SymbolicSize

_lock = threading.Lock()
_watchers: list["Assumptions"] = []
_remainders: dict[tuple[CodeType, int], Any] = {}  # by the function that took each, and its id


class Assumptions:
    """The symbolic sizes that a function's code took to be unequal.

    They are kept over all its traces, since JAX's caches let an inner function run only in the first.
    """

    def __init__(self) -> None:
        self.nonzero: dict[Any, str] = {}  # each size that was taken not to be 0, and the line that did

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with _lock:
            _watchers.append(self)
            _install(_WATCHING)
        try:
            yield
        finally:
            with _lock:
                _watchers.remove(self)
                if not _watchers:
                    _remainders.clear()
                    _install(_PLAIN)

    def broken(self, types: Any, values: Mapping[str, int]) -> str | None:
        """Why a trace for the symbolic `types` is wrong at these values, if it is."""
        scopes = {size.scope for size in symbolic_sizes(types)} if self.nonzero else ()
        for size, line in self.nonzero.copy().items():
            if size.scope in scopes and size_variables(size) <= values.keys() and evaluate_size(size, values) == 0:
                return f"a comparison of sizes at {line} has several answers"
        return None


def _install(methods: Mapping[str, Any]) -> None:
    for name, method in methods.items():
        if method is None:
            delattr(_Size, name)
        else:
            setattr(_Size, name, method)


def _noting_remainder(divide: Any) -> Callable[[Any, Any], Any]:
    def noting(size: Any, other: Any) -> Any:
        result = divide(size, other)
        if isinstance(remainder := result[1] if isinstance(result, tuple) else result, _Size):
            _remainders[sys._getframe(1).f_code, id(remainder)] = remainder
        return result

    return noting


_WATCHING = {
    "__eq__": lambda size, other: _compare(size, other),
    "__ne__": lambda size, other: not _compare(size, other),
    "__bool__": lambda size: not _compare(size, 0),
    **{name: _noting_remainder(vars(_Size).get(name)) for name in ("__mod__", "__rmod__", "__divmod__", "__rdivmod__")},
}
_PLAIN: dict[str, Any] = {name: vars(_Size).get(name) for name in _WATCHING}


def _compare(size: Any, other: Any) -> bool:
    if _PLAIN["__eq__"](size, other):
        return True
    asker = sys._getframe(2)
    is_comparable = size.scope is other.scope if isinstance(other, _Size) else is_constant_dim(other)
    if is_comparable and _takes_for_proof(asker, size):
        for watcher in _watchers.copy():
            watcher.nonzero.setdefault(size - other, f"{asker.f_code.co_filename}:{asker.f_lineno}")
    return False


def _takes_for_proof(asker: FrameType, size: Any) -> bool:
    """Whether the code that asks treats an answer of False as "unequal".

    JAX knows that False means unknown, except where a function tests a remainder that it took itself.
    The gradient of `rfft` does that. A remainder that is handed on, as by `roll`, is a size like any other.
    """
    module = asker.f_globals.get("__name__", "")
    package = module.partition(".")[0]
    if package == "jax" and module not in (is_constant_dim.__module__, SymbolicSize.__module__):
        return (asker.f_code, id(size)) in _remainders
    return package not in ("jax", "jaxshape", "opt_einsum")
