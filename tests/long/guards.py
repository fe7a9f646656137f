"""Removes the guards of rules one at a time, and reports those that no test misses.

    python tests/long/guards.py [--seconds=N] tests/test_rule_declarations.py tests/test_linalg.py ...

A guard is one of the conditions under which a function of `rules/` or `passes/` declines: an operand of the `or` in
`if a or b: return None`, or of the `and` in a last statement `if a and b: return rewritten`. Each test runs once as
it is, which shows the guards that stop something in it, and then once without each of those.
"""

import argparse
import ast
import builtins
import contextlib
import importlib.machinery
import signal
import sys
import time
from collections import Counter
from pathlib import Path

import pytest
from _pytest.runner import runtestprotocol

ROOT = Path(__file__).parents[2]
FOLDERS = [ROOT / "jaxshape" / name for name in ("rules", "passes")]


class Guards:
    def __init__(self):
        self.labels = []  # where each stands, and its text
        self.removed = None
        self.tripped = set()

    def evaluate(self, guard, value, declines_on):
        if bool(value) == declines_on:
            self.tripped.add(guard)
            if guard == self.removed:
                return not declines_on
        return value

    def instrument(self, tree, path):
        functions = [x for x in ast.walk(tree) if isinstance(x, ast.FunctionDef)]
        last = {function.body[-1] for function in functions}
        for branch in [x for x in ast.walk(tree) if isinstance(x, ast.If) and not x.orelse]:
            if isinstance(end := branch.body[-1], ast.Return) and (_declines(end) or branch in last):
                branch.test = self._wrapped(branch.test, _declines(end), path)
        return ast.fix_missing_locations(tree)

    def _wrapped(self, test, declines_on, path):
        if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.Or if declines_on else ast.And):
            return ast.BoolOp(test.op, [self._wrapped(x, declines_on, path) for x in test.values])
        self.labels.append(f"{path.relative_to(ROOT)}:{test.lineno}: {ast.unparse(test)}")
        arguments = [ast.Constant(len(self.labels) - 1), test, ast.Constant(declines_on)]
        return ast.Call(ast.Name("_evaluate_guard", ast.Load()), arguments, [])

    def install(self):
        builtins._evaluate_guard = self.evaluate
        plain = importlib.machinery.SourceFileLoader.get_code

        def get_code(loader, name):
            if not any((path := Path(loader.path).resolve()).is_relative_to(folder) for folder in FOLDERS):
                return plain(loader, name)
            return compile(self.instrument(ast.parse(path.read_text()), path), path, "exec")

        importlib.machinery.SourceFileLoader.get_code = get_code


def _declines(statement):
    """None, or a reason."""
    value = statement.value or ast.Constant(None)
    return isinstance(value, ast.JoinedStr) or (isinstance(value, ast.Constant) and isinstance(value.value, str | None))


@contextlib.contextmanager
def _time_limit(seconds):
    """A rule without its guard may never end, which fails the test."""
    signal.signal(signal.SIGALRM, lambda *_: pytest.fail("timed out"))
    signal.alarm(seconds)
    try:
        yield
    finally:
        signal.alarm(0)


class Plugin:
    def __init__(self, guards, seconds, tries):
        self.guards, self.deadline, self.most_tries = guards, time.monotonic() + seconds, tries
        self.caught, self.tries, self.tests = set(), Counter(), 0

    def _passes(self, item, without=None):
        self.guards.removed, self.guards.tripped = without, set()
        with _time_limit(60):
            return not any(report.failed for report in runtestprotocol(item, log=False))

    def pytest_runtestloop(self, session):
        for item in session.items:
            if time.monotonic() > self.deadline:
                break
            self.tests += 1
            if not self._passes(item):
                print(f"fails as it is: {item.nodeid}")
                continue
            for guard in sorted(self.guards.tripped - self.caught):
                if self.tries[guard] < self.most_tries:
                    self.tries[guard] += 1
                    if not self._passes(item, without=guard):
                        self.caught.add(guard)
        self._report(len(session.items))
        return True

    def _report(self, tests):
        verdicts = Counter()
        for guard, label in enumerate(self.guards.labels):
            verdict = (
                "caught" if guard in self.caught else "not missed" if self.tries[guard] else "never stops anything"
            )
            verdicts[verdict] += 1
            if guard not in self.caught:
                print(f"{verdict}: {label}")
        print(f"{len(self.guards.labels)} guards, {self.tests} of {tests} tests: {dict(verdicts)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no test after this long")
    parser.add_argument("--tries", type=int, default=sys.maxsize, help="the most tests to try for one guard")
    flags, for_pytest = parser.parse_known_args()
    (guards := Guards()).install()
    plugin = Plugin(guards, flags.seconds, flags.tries)
    pytest.main(["-q", "-s", "--tb=no", "-p", "no:warnings", *for_pytest], [plugin])
    return not guards.labels or len(plugin.caught) < len(guards.labels)


if __name__ == "__main__":
    sys.exit(main())
