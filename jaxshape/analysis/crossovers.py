"""The sizes at which one way to lower an operation overtakes another, by backend and JAX version.

They are steps in XLA's behaviour, such as a change of kernel, which the rates of `cost.py` cannot
express. The sweeps in `benchmarks/` have points on both sides of each. A few are switches, with the values 0 and 1.
"""

import functools
import json
import math
from collections.abc import Mapping
from pathlib import Path

from jaxshape.ir import compat


@functools.cache
def crossovers_for(platform: str) -> Mapping[str, float]:
    """Each version lists what has changed since the one before. `null` means at no size."""
    table = json.loads(Path(__file__).with_name("crossovers.json").read_text())[platform]
    found: dict[str, float | None] = {}
    for version, changes in table.items():
        if not found or tuple(map(int, version.split("."))) <= compat.VERSION:
            found |= changes
    return {name: math.inf if size is None else size for name, size in found.items()}
