"""How a report shows itself in a notebook, and saves itself as a page."""

import importlib.util
import os
from abc import ABC, abstractmethod
from pathlib import Path

from jaxshape.system.collector import collecting_rarely
from jaxshape.tools.report.html.document import standalone

_LIBRARIES = ("jinja2", "matplotlib", "pygments", "pygraphviz")


class Displayed(ABC):
    @abstractmethod
    def _markup(self) -> str:
        """The report as a fragment of HTML. Only this may import the optional libraries."""

    @collecting_rarely()
    def _repr_html_(self) -> str | None:
        """The HTML for a notebook. Without the optional libraries it is None, and the notebook shows the text."""
        return None if _missing() else self._markup()

    @collecting_rarely()
    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the report as one HTML file, which needs no network."""
        if missing := _missing():
            raise ModuleNotFoundError(
                f"Saving a report needs {', '.join(missing)}. Install jaxshape with its `notebook` extra."
            )
        page = standalone(f"jaxshape: {type(self).__name__}", self._markup())
        Path(path).write_text(page, encoding="utf-8", errors="replace")


def _missing() -> list[str]:
    return [name for name in _LIBRARIES if importlib.util.find_spec(name) is None]
