"""The built-in rules: every declaration in the packages that hold them."""

import functools
import importlib
import pkgutil

from jaxshape.rewrite.rule import Rule

_PACKAGES = ("jaxshape.rules", "jaxshape.passes", "jaxshape.memory")

# Names of rules and families that a release had, which `disable=` still takes, with the rules that now do their work.
RETIRED: dict[str, tuple[str, ...]] = {
    "invert_tridiagonal": ("invert_by_structure",),
    "add_few_rows": ("combine_few_rows",),
    "carry_result_of_test": ("read_before_writing",),
    "cancel_transposes_around_entries": (),
}


@functools.cache
def builtin_rules() -> tuple[Rule, ...]:
    """In the order in which they are tried: by package, by file name, and then as they stand in the file."""
    rules: list[Rule] = []
    for name in _PACKAGES:
        path = importlib.import_module(name).__path__
        for found in pkgutil.walk_packages(path, f"{name}."):
            members = vars(importlib.import_module(found.name)).values()
            rules += [x for x in members if isinstance(x, Rule) and x.function.__module__ == found.name]
    return tuple(rules)
