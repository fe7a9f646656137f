"""Keeps Python's cycle collector from slowing down work that builds many objects and drops few."""

import contextlib
import gc
from collections.abc import Iterator

_NEW_OBJECTS = 200_000  # between two collections, in place of some hundreds


@contextlib.contextmanager
def collecting_rarely() -> Iterator[None]:
    """A context in which the cycle collector seldom runs.

    As a graph grows, the collector would scan the whole heap again and again, for a third of the time.
    """
    usual, *_ = gc.get_threshold()
    if not 0 < usual < _NEW_OBJECTS:  # whoever changed it, on any thread, changes it back
        yield
        return
    try:
        gc.set_threshold(_NEW_OBJECTS)
        yield
    finally:
        gc.set_threshold(usual)
