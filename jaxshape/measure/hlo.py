"""Reads what XLA has compiled."""

import math
import re
from typing import Any

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) \(.*\{\n((?:  .*\n)*)\}", re.MULTILINE)


def computations(hlo: str) -> list[tuple[str, str, str]]:
    """For each: a mark that is empty unless it is the entry, its name, and its instructions."""
    return _COMPUTATION.findall(hlo)


def array_bytes(bits: str, shape: str) -> int:
    """From the "32" and the "3,4" of `f32[3,4]`."""
    return math.prod(map(int, filter(None, shape.split(",")))) * max(int(bits or 8) // 8, 1)


def assigned_bytes(compiled: Any) -> int | None:
    """The buffers beyond the arguments that XLA assigns on one device, where the backend tells."""
    if (sizes := compiled.memory_analysis()) is None:
        return None
    return sizes.temp_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
