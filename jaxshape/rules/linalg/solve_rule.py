"""The declaration of a rule on solves."""

import functools
from collections.abc import Callable
from typing import Any

from jaxshape.analysis.solves import SOLVES, Solve, read_solve
from jaxshape.rewrite.rule import Rule, rule
from jaxshape.rewrite.values import Checked


def solve_rule(**declaration: Any) -> Callable[[Callable[[Solve, Any], Any]], Rule]:
    """Declares `function(solve, operation)` as a rule for every spelling of a solve. It returns the solution."""

    def declare(function: Callable[[Solve, Any], Any]) -> Rule:
        @functools.wraps(function)
        def on_solve(operation: Any) -> Any:
            if solve := read_solve(operation):
                result = function(solve, operation)
                if solve.triangle or isinstance(result, str | None):
                    return result
                return result._replace(value=[result.value]) if isinstance(result, Checked) else [result]

        return rule(SOLVES, **declaration)(on_solve)

    return declare
