"""Removes the guards of rules one at a time, and reports those that no test misses.

    python tests/long/guards.py [--only=PATH,...] [--tries=N] [TESTS ...]

A guard is one of the conditions under which a function in a folder of rules declines: an operand of the
`or` in `if a or b: return None`, or of the `and` in `if a and b: return rewritten` where the function declines at its
end. Each test runs once as it is, which shows the guards that stop something in it. Then each guard is removed, and
those tests run again until one fails.
"""

import argparse
import ast
import builtins
import contextlib
import importlib.machinery
import signal
import sys
import time
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

import pytest
from _pytest.runner import runtestprotocol

ROOT = Path(__file__).resolve().parents[2]
FOLDERS = [ROOT / "jaxshape" / name for name in ("rules", "backends/cpu", "memory")]
TESTS = [*ROOT.glob("tests/*/test_*_guards.py"), ROOT / "tests" / "rules" / "test_declarations.py"]


class Guard(NamedTuple):
    path: Path
    line: int
    function: str
    text: str

    def __str__(self):
        return f"{self.path}:{self.line}: {self.text}"

    def distance_to(self, test):
        """The test that was written for a guard is likely to be named for its function, or else for its family."""
        family = Path(self.path.parts[2]).stem
        return 0 if self.function in test.name else 1 if family in test.path.name else 2


class Guards:
    def __init__(self, paths):
        self.paths, self.found = paths, []
        self.removed, self.tripped = None, set()

    def evaluate(self, index, value, declines_on):
        if bool(value) == declines_on:
            self.tripped.add(index)
            if index == self.removed:
                return not declines_on
        return value

    def install(self):
        builtins._evaluate_guard = self.evaluate
        plain = importlib.machinery.SourceFileLoader.get_code

        def get_code(loader, name):
            path = Path(loader.path).resolve()
            if not any(map(path.is_relative_to, self.paths)):
                return plain(loader, name)
            return compile(self._instrumented(ast.parse(path.read_text()), path.relative_to(ROOT)), path, "exec")

        importlib.machinery.SourceFileLoader.get_code = get_code

    def _instrumented(self, tree, path):
        for function in [x for x in ast.walk(tree) if isinstance(x, ast.FunctionDef)]:
            declines_at_end = not isinstance(last := function.body[-1], ast.Return) or _is_refusal(last)
            for branch in _branches(function):
                end = branch.body[-1]
                declines = isinstance(end, ast.Return) and _is_refusal(end)
                if declines or (declines_at_end and _ends_in_return(branch)):
                    branch.test = self._wrapped(branch.test, declines, path, function.name)
        return ast.fix_missing_locations(tree)

    def _wrapped(self, test, declines_on, path, function):
        if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.Or if declines_on else ast.And):
            return ast.BoolOp(test.op, [self._wrapped(x, declines_on, path, function) for x in test.values])
        self.found.append(Guard(path, test.lineno, function, ast.unparse(test)))
        arguments = [ast.Constant(len(self.found) - 1), test, ast.Constant(declines_on)]
        return ast.Call(ast.Name("_evaluate_guard", ast.Load()), arguments, [])


def _branches(node):
    """Each `if` without an `else`, but for those of inner functions."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.If) and not child.orelse:
            yield child
        if not isinstance(child, ast.FunctionDef):
            yield from _branches(child)


def _ends_in_return(statement):
    while isinstance(statement, ast.If | ast.For):
        statement = statement.body[-1]
    return isinstance(statement, ast.Return)


def _is_refusal(statement):
    """None, False, or a reason."""
    match statement.value:
        case None | ast.JoinedStr() | ast.Constant(None | False | str()):
            return True
    return False


@contextlib.contextmanager
def _time_limit(seconds):
    """A rule without its guard may never end, which fails the test."""
    signal.signal(signal.SIGVTALRM, lambda *_: pytest.fail("timed out"))
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


class Plugin:
    def __init__(self, guards, tries):
        self.guards, self.tries, self.is_clean = guards, tries, False

    def _failure(self, test, without=None, limit=60):
        self.guards.removed, self.guards.tripped = without, set()
        with _time_limit(limit):
            return next((x.longreprtext for x in runtestprotocol(test, log=False) if x.failed), None)

    def pytest_runtestloop(self, session):
        stopped, seconds, broken = defaultdict(list), {}, session.testsfailed
        for test in session.items:
            start = time.process_time()
            if (failure := self._failure(test)) is not None:
                print(f"fails as it is: {test.nodeid}: {failure[-400:]}")
                broken += 1
                continue
            seconds[test] = time.process_time() - start
            for index in self.guards.tripped:
                stopped[index].append(test)
        verdicts = Counter()
        for index, guard in enumerate(self.guards.found):
            tests = sorted(stopped[index], key=lambda test: (guard.distance_to(test), seconds[test]))[: self.tries]
            if any(self._failure(test, index, limit=3 + 10 * seconds[test]) is not None for test in tests):
                verdicts["caught"] += 1
            else:
                verdicts[verdict := "not missed" if tests else "never stops anything"] += 1
                print(f"{verdict}: {guard}")
        print(f"{len(self.guards.found)} guards, {len(session.items)} tests: {dict(verdicts)}")
        self.is_clean = not broken and set(verdicts) == {"caught"}
        return True


def _sources(text):
    paths = [Path(x).resolve() for x in text.split(",")]
    for path in paths:
        if not path.exists() or not any(map(path.is_relative_to, FOLDERS)):
            raise argparse.ArgumentTypeError(f"{path} is no file or folder in jaxshape's rules, backends/cpu or memory")
    return paths


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tests", nargs="*", default=TESTS, help="by default, the guards' tests and the declarations")
    parser.add_argument("--only", type=_sources, action="extend", help="the sources whose guards to remove")
    parser.add_argument("--tries", type=int, help="the most tests to try for one guard")
    parser.add_argument("-k", default="", help="picks tests, as it does for pytest")
    flags = parser.parse_args()
    (guards := Guards(flags.only or FOLDERS)).install()
    plugin = Plugin(guards, flags.tries)
    pytest.main(["-q", "-s", "--tb=line", "-p", "no:warnings", "-k", flags.k, *map(str, flags.tests)], [plugin])
    return not plugin.is_clean


if __name__ == "__main__":
    sys.exit(main())
