"""The rates of the cost model: those that come with jaxshape, and those that the user has calibrated."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxshape.system.files import write_whole
from jaxshape.system.stored import Positive, UnreadableError, cache_folder, from_json, read_stored

SHIPPED = Path(__file__).with_name("rates.json")
_FORMAT = 1


def own_file() -> Path:
    """Returns the file of the user's calibration."""
    return cache_folder() / "rates.json"


def read_rates(path: Path) -> dict[str, Any]:
    """Returns the rates in a file, by platform and JAX version. A file that does not exist has none."""
    try:
        return read_stored(path, _FORMAT, _checked) if os.path.exists(path) else {}
    except UnreadableError as error:
        own = "Delete it to use the shipped rates, or upgrade jaxshape if a later version wrote it."
        advice = "Reinstall jaxshape." if path == SHIPPED else own
        raise ValueError(f"The calibration in {path} cannot be used, because {error}. {advice}") from error


def store_rates(path: Path, platform: str, version: str, rates: Mapping[str, float]) -> None:
    """Adds rates to a file. Those of other platforms and versions stay."""
    table = read_rates(path)
    table.setdefault(platform, {}).setdefault(version, {}).update(rates)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_whole(path, json.dumps({"format": _FORMAT, **table}, indent=2) + "\n")


def version_of(text: str) -> tuple[int, ...]:
    return tuple(map(int, text.split(".")))


def _checked(table: dict[str, Any]) -> dict[str, Any]:
    """Returns the table. Raises if a version is not one, or a rate is not a positive number."""
    for platform in table.keys() - {"generic"}:
        for version, rates in table[platform].items():
            version_of(version)
            from_json(dict[str, Positive], rates)
    return table
