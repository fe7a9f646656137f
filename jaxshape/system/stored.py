"""Reads the JSON files that jaxshape stores. Each has a format number, and may have been damaged since."""

import dataclasses
import json
import math
import os
from collections.abc import Callable
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

T = TypeVar("T")
Positive = Annotated[float, "positive"]

_MAX_BYTES = 1 << 26


class UnreadableError(ValueError):
    """A stored file cannot be used. The message gives the cause, worded to follow "because"."""


class LaterFormatError(UnreadableError):
    """A later version of jaxshape wrote the file."""


def cache_folder() -> Path:
    """Returns the folder that holds this user's calibration and tuning choices."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "jaxshape")


def read_stored(path: Path, version: int, parse: Callable[[Any], T], key: str = "format") -> T:
    """Returns what `parse` makes of a JSON object whose `key` holds this format version. Raises `UnreadableError`."""
    try:
        with path.open("rb") as file:
            stored = json.loads(file.read(_MAX_BYTES))
        if (found := from_json(int, stored.pop(key))) == version:
            return parse(stored)
    except OSError as error:
        raise UnreadableError(f"of this error: {error.strerror or error}") from error
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise UnreadableError(f"it is damaged ({type(error).__name__}: {error})") from error
    kind = LaterFormatError if found > version else UnreadableError
    raise kind(f"its format is {found}, and this version reads format {version}")


def from_json(kind: Any, value: Any) -> Any:
    """Returns JSON data as the type `kind`, such as a dataclass or `list[str] | None`. Raises if it does not fit."""
    origin, parts = get_origin(kind), get_args(kind)
    if dataclasses.is_dataclass(kind) and isinstance(kind, type):
        return kind(*(from_json(field.type, value[field.name]) for field in dataclasses.fields(kind)))
    if origin in (Union, UnionType):
        return None if value is None else from_json(parts[0], value)
    if origin is dict:
        return {from_json(parts[0], key): from_json(parts[1], item) for key, item in value.items()}
    if origin in (list, frozenset):
        return origin(from_json(parts[0], item) for item in from_json(list, value))
    if origin is Literal:
        fits = value in parts
    elif kind == Positive:
        fits = 0 < value < math.inf
    else:
        fits = isinstance(value, int | float if kind is float else kind)
    if not fits:
        raise ValueError(f"{value!r:.40} is not a valid value")
    return value
