"""Acts on a module when someone else imports it. `api/launcher.py` loads this file before JAX, so it imports none."""

import importlib.util
import sys
from collections.abc import Callable, Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Action = Callable[[ModuleType], None]


def after_import(actions: Mapping[str, Action]) -> None:
    """Hands each named module to its action: now if it is imported already, and otherwise as soon as it is."""
    sys.meta_path.insert(0, _Finder(actions))
    for name, action in actions.items():
        if module := sys.modules.get(name):
            action(module)


class _Finder:
    """Leaves the search to Python's other finders, and adds the action to the loader that they give."""

    def __init__(self, actions: Mapping[str, Action]) -> None:
        self._actions, self._searching = actions, set[str]()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._actions or name in self._searching:
            return None
        self._searching.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching.remove(name)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:  # a loader can serve many modules
                    self._actions[name](module)

            spec.loader.exec_module = execute_and_act  # type: ignore[method-assign]
        return spec
