"""Keeps choices on disk, one small file for each, so that processes can share a folder without a lock."""

import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from jaxshape.system.files import write_whole
from jaxshape.tools.tuning.choice import Choice

FORMAT = 1
_MAX_BYTES = 1 << 20

_unsaved: dict[Path, Choice] = {}  # so that a process tunes a program once, even if it cannot write


def default_folder() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(cache, "jaxshape", "tuning")


class StoredChoice:
    """The file for one program on one kind of device. Trouble with it is a warning, never an error."""

    def __init__(self, folder: Path, key: str, warn: Callable[[str], None]) -> None:
        self.path, self._warn = folder / f"{key}.json", warn
        self._is_newer = False

    def load(self) -> Choice | None:
        try:
            return self._read()
        except (FileNotFoundError, NotADirectoryError):
            pass
        except (OSError, ValueError, RecursionError) as error:
            self._warn(f"jaxshape ignores a tuning file at {self.path}, because {_cause(error)}")
        return _unsaved.get(self.path)

    def _read(self) -> Choice:
        with self.path.open("rb") as file:
            data = json.loads(file.read(_MAX_BYTES))
        found = data.get("format") if isinstance(data, dict) else None
        if found != FORMAT:
            self._is_newer = isinstance(found, int) and found > FORMAT
            raise ValueError(f"its format is {found!r}, and this version reads format {FORMAT}")
        return Choice.from_json(data.get("choice"))

    def save(self, choice: Choice, notes: Mapping[str, Any]) -> None:
        """Stores a choice, unless a newer version of jaxshape wrote the file."""
        _unsaved[self.path] = choice
        if self._is_newer:
            return
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            write_whole(self.path, json.dumps({"format": FORMAT, "choice": choice.to_json(), **notes}, indent=1))
            _unsaved.pop(self.path, None)
        except OSError as error:
            self._warn(
                f"jaxshape cannot store its tuning at {self.path.parent}, because {_cause(error)}. "
                "The next process will tune again. Pass tune=pathlib.Path(...) to use another folder."
            )


def _cause(error: Exception) -> str:
    if isinstance(error, OSError):
        return f"of this error: {error.strerror or error}"
    return str(error) if type(error) is ValueError else f"it is damaged: {error}"
