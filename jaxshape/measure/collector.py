"""Keeps Python's cycle collector out of work that builds many objects and drops few."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """As a graph grows, the collector scans the whole heap again and again, for a third of the time or more."""
    if not gc.isenabled():  # whoever paused it, on any thread, resumes it
        yield
        return
    try:
        gc.disable()
        yield
    finally:
        gc.enable()
