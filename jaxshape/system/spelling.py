"""Helps with a misspelled name."""

import difflib
from collections.abc import Iterable


def suggestion(name: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """A sentence that offers the closest known name, or an empty string if none is close."""
    return "".join(f" Did you mean {match!r}?" for match in difflib.get_close_matches(name, known, 1, cutoff))
