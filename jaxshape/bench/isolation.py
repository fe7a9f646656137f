"""Runs a job in a process of its own, so that a crash, a hang or a leak there harms nothing here."""

import multiprocessing
import os
import signal
import sys
import tempfile
import time
import traceback
import unittest
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Literal, TypeVar

from jaxshape.system.imports import unavailable_library

T = TypeVar("T")
Announce = Callable[[str], None]  # a job tells what it is about to do, for the report of its failure

_DETAIL_LENGTH = 4000


class Stopped(Exception):
    """The job failed, crashed, timed out or skipped itself, and so gave no answer."""

    def __init__(self, status: Literal["failed", "skipped"], reason: str, stage: str, details: str) -> None:
        super().__init__(reason if status == "skipped" else f"{reason} (while {stage})")
        self.status, self.stage, self.details = status, stage, details[-_DETAIL_LENGTH:].strip()


def isolated(job: Callable[[Announce], T], timeout: float) -> T:
    """The answer of `job`, which must be picklable. Raises `Stopped` if there is none in time."""
    context = _context()
    receiver, sender = context.Pipe(duplex=False)
    with receiver, tempfile.TemporaryDirectory() as directory:
        output = Path(directory, "output")
        output.touch()
        process = context.Process(target=_serve, args=(job, sender, output))
        with sender:
            process.start()
        deadline, stage = time.monotonic() + timeout, "starting"
        try:
            while (left := deadline - time.monotonic()) > 0 and receiver.poll(left):
                match receiver.recv():
                    case "stage", text:
                        stage = text
                    case "answer", answer:
                        return answer
                    case status, reason, details:
                        raise Stopped(status, reason, stage, details)
            reason = f"no answer in {timeout:g} s"
        except EOFError:
            process.join(timeout)
            reason = _describe_exit(process.exitcode)
        finally:
            process.kill()
            process.join()
        raise Stopped("failed", reason, stage, output.read_text(errors="replace"))


def _context() -> Any:
    if sys.platform != "linux":
        return multiprocessing.get_context("spawn")
    # Children fork from a server that has imported JAX and started no backend. That saves a second each.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["jaxshape.bench.jobs"])
    return context


def _serve(job: Callable[[Announce], Any], parent: Connection, output: Path) -> None:
    with output.open("wb") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    try:
        parent.send(("answer", job(lambda stage: parent.send(("stage", stage)))))
    except Exception as error:
        if reason := _reason_to_skip(error):
            parent.send(("skipped", reason, ""))
        else:
            parent.send(("failed", summarize(error), traceback.format_exc()))


def summarize(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".strip().splitlines()[0][:200]


def _reason_to_skip(error: Exception) -> str | None:
    if isinstance(error, unittest.SkipTest):
        return str(error) or "skipped by the case"
    return unavailable_library(error)


def _describe_exit(code: int | None) -> str:
    if code is not None and code < 0:
        return f"the process was ended by signal {-code}: {signal.strsignal(-code)}"
    return f"the process exited with status {code}"
