"""Writes files that other processes may be reading or writing too."""

import os
import uuid
from pathlib import Path


def write_whole(path: Path, text: str) -> None:
    """Writes a file atomically.

    A reader sees the old file or the new one, never a part, even if the write is interrupted.
    """
    if path.exists() and not path.is_file():  # such as /dev/stdout, which must not be replaced
        path.write_text(text, encoding="utf-8")
        return
    path = path.resolve()
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("x", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
