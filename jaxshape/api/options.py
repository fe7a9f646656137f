"""Checks the keywords of `optimize` and `transform`."""

import dataclasses
import math
import numbers
import os
import re
from collections.abc import Collection, Mapping
from fractions import Fraction
from typing import Any

from jaxshape.rewrite.errors import OptimizationError
from jaxshape.rewrite.options import Options, as_tuple
from jaxshape.rewrite.rule import LEVELS, Rule
from jaxshape.rewrite.schedule import builtin_rules
from jaxshape.system.spelling import suggestion
from jaxshape.tools.measure.call import JIT_KEYWORDS

OWN_KEYWORDS = tuple(field.name for field in dataclasses.fields(Options) if field.name != "warned")


def is_switched_off() -> bool:
    return os.environ.get("JAXSHAPE_DISABLE", "").lower() not in ("", "0", "false", "no", "off")


def parse(keywords: Mapping[str, Any], others: Collection[str] = JIT_KEYWORDS) -> tuple[Options, dict[str, Any]]:
    """Returns the checked options of jaxshape, and the remaining keywords. Those must be named in `others`."""
    for name in keywords:
        if name not in OWN_KEYWORDS and name not in others:
            raise TypeError(f"There is no option {name!r}.{suggestion(name, [*OWN_KEYWORDS, *others])}")
    own = {name: value for name, value in keywords.items() if name in OWN_KEYWORDS}
    if own.get("numerics", "real") not in LEVELS:
        raise ValueError(f"numerics must be 'exact', 'real' or 'fast', not {own['numerics']!r}.")
    if own.get("mode", "fused") not in ("fused", "stepwise"):
        raise ValueError(f"mode must be 'fused' or 'stepwise', not {own['mode']!r}.")
    for name in ("strict", "check"):
        if not isinstance(own.get(name, False), bool):
            raise TypeError(f"{name} must be True or False, not {own[name]!r}.")
    if not isinstance(own.get("tune", False), bool | os.PathLike):
        raise TypeError(f"tune must be True or False, or the pathlib.Path of a folder, not {own['tune']!r}.")
    own["memory_limit"] = _memory_limit(own.get("memory_limit"))
    own["rules"] = _rules(own.get("rules", ()))
    own["disable"] = _disabled(own.get("disable", ()), own["rules"])
    return Options(**own), {name: value for name, value in keywords.items() if name not in OWN_KEYWORDS}


def _memory_limit(given: Any) -> int | None:
    if given is None:
        return None
    is_huge = isinstance(given, numbers.Rational) and max(abs(int(given.numerator)), int(given.denominator)) >= 2**63
    shown = "a number of that size" if is_huge else repr(given)  # Python refuses to print very long integers
    advice = f"memory_limit must be a number of bytes or a size like '2GiB' or '500 MB', not {shown}."
    if isinstance(given, str):
        match = re.fullmatch(r"\s*(\d{1,24}\.?\d{0,24})\s*(?:([kmgt])(i?)b|b?)\s*", given, re.IGNORECASE)
        if not match:
            raise ValueError(advice)
        given = Fraction(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index((match[2] or " ").lower())
    if isinstance(given, bool) or not isinstance(given, numbers.Real):
        raise TypeError(advice)
    size: Any = given
    if not 1 <= size < math.inf:
        raise ValueError(f"{advice} It must be finite, and at least one byte.")
    return min(int(size), 2**63)  # more than any machine addresses, and still within the range of floats


def _rules(given: Any) -> tuple[Rule, ...]:
    rules = as_tuple(given)
    for rule in rules:
        if not isinstance(rule, Rule):
            raise TypeError(f"rules takes functions declared with @jaxshape.rule(primitive), but got {rule!r}.")
    return rules


def _disabled(given: Any, own_rules: tuple[Rule, ...]) -> frozenset[str]:
    names = as_tuple(given)
    if not names:
        return frozenset()
    try:
        known = sorted({name for rule in (*builtin_rules(), *own_rules) for name in (rule.name, rule.family)})
    except OptimizationError:
        return frozenset(names)  # no rule will run, and the rewriting reports why
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"disable takes the names of rules or families, but got {name!r}.")
        if name not in known:
            raise ValueError(
                f"disable: no rule or family is named {name!r}.{suggestion(name, known, cutoff=0)} "
                "`jaxshape rules` lists them all."
            )
    return frozenset(names)
