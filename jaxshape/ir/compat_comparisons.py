"""Notices when Python code takes two symbolic sizes to differ, without proof.

JAX answers `n == 1` with False and `bool(n % 2)` with True, since it needs equality for hashing. It has no hook
for these answers, so its class of sizes gets watching methods for as long as a function is being traced.
"""

import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Any

from jax._src import core
from jax._src.export import shape_poly

_Size: Any = shape_poly._DimExpr
_PLAIN = {name: vars(_Size).get(name) for name in ("__eq__", "__ne__", "__bool__")}
_WRITTEN_FOR_SYMBOLS = ("jax", "jaxshape", "opt_einsum")

_lock = threading.Lock()
_watchers: dict[object, dict[Any, str]] = {}


@contextlib.contextmanager
def watching(nonzero: dict[Any, str]) -> Iterator[None]:
    """Adds each size that is taken not to be 0, with the source line that does so."""
    with _lock:
        _watchers[token := object()] = nonzero
        _Size.__eq__, _Size.__ne__, _Size.__bool__ = _equal, _unequal, _is_true
    try:
        yield
    finally:
        with _lock:
            del _watchers[token]
            if not _watchers:
                _restore()


def _restore() -> None:
    for name, method in _PLAIN.items():
        if method is None:
            delattr(_Size, name)
        else:
            setattr(_Size, name, method)


def _equal(size: Any, other: Any) -> bool:
    return _compare(size, other)


def _unequal(size: Any, other: Any) -> bool:
    return not _compare(size, other)


def _is_true(size: Any) -> bool:
    return not _compare(size, 0)


def _compare(size: Any, other: Any) -> bool:
    if _PLAIN["__eq__"](size, other):  # type: ignore[misc]
        return True
    asker = sys._getframe(2)
    if asker.f_globals.get("__name__", "").partition(".")[0] in _WRITTEN_FOR_SYMBOLS:
        return False
    if size.scope is other.scope if isinstance(other, _Size) else core.is_constant_dim(other):
        for nonzero in list(_watchers.values()):
            nonzero.setdefault(size - other, f"{asker.f_code.co_filename}:{asker.f_lineno}")
    return False
