"""Keeps choices on disk, one small file for each, so that processes can share a folder without a lock."""

import dataclasses
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from jaxshape.system.files import write_whole
from jaxshape.system.stored import LaterFormatError, UnreadableError, from_json, read_stored
from jaxshape.tools.tuning.choice import Choice

FORMAT = 1

_unsaved: dict[Path, Choice] = {}  # so that a process tunes a program once, even if it cannot write


def as_text(choice: Choice, notes: Mapping[str, Any]) -> str:
    """Returns the JSON of a choice, with notes for people who read it."""
    return json.dumps({"format": FORMAT, "choice": dataclasses.asdict(choice), **notes}, indent=1, default=sorted)


def choice_in(stored: Mapping[str, Any]) -> Choice:
    return from_json(Choice, stored["choice"])


class StoredChoice:
    """The file for one program on one kind of device. Trouble with it is a warning, never an error."""

    def __init__(self, folder: Path, key: str, warn: Callable[[str], None]) -> None:
        self.path, self._warn = folder / f"{key}.json", warn
        self._is_newer = False

    def load(self) -> Choice | None:
        try:
            if os.path.exists(self.path):
                return read_stored(self.path, FORMAT, choice_in)
        except UnreadableError as error:
            self._is_newer = isinstance(error, LaterFormatError)
            self._warn(f"jaxshape ignores a tuning file at {self.path}, because {error}")
        return _unsaved.get(self.path)

    def save(self, choice: Choice, notes: Mapping[str, Any]) -> None:
        """Stores a choice, unless a newer version of jaxshape wrote the file."""
        _unsaved[self.path] = choice
        if self._is_newer:
            return
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            write_whole(self.path, as_text(choice, notes))
            _unsaved.pop(self.path, None)
        except OSError as error:
            self._warn(
                f"jaxshape cannot store its tuning at {self.path.parent}, because of this error: {error}. "
                "The next process will tune again. Pass tune=pathlib.Path(...) to use another folder."
            )
