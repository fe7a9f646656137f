"""What a run of the harness found, and its stored form."""

import dataclasses
import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, get_args

from jaxshape.system.files import write_whole
from jaxshape.tools.measure.measurement import Measurement
from jaxshape.tools.measure.timing import Estimate

FORMAT = "jaxshape-bench"
FORMAT_VERSION = 1

# The versions of a case, in the order of their columns, with their headings.
VERSIONS = {"jit": "jax.jit", "ours": "jaxshape", "expert": "expert", "enzyme": "Enzyme-JAX"}

WHOLE_SUITE = "*"  # stands for the cases of a file that cannot be imported

Status = Literal["ok", "wrong", "failed", "skipped"]


@dataclass
class Result:
    """One case. `message` says why it is not ok, and `details` holds a traceback or the process's output."""

    suite: str
    name: str
    status: Status = "ok"
    message: str = ""
    details: str = ""
    notes: list[str] = field(default_factory=list)
    max_error: float | None = None  # of ours, beside jax.jit
    measurements: dict[str, Measurement] = field(default_factory=dict)

    @property
    def title(self) -> str:
        return f"{self.suite}/{self.name}"

    @property
    def is_broken(self) -> bool:
        return self.status in ("wrong", "failed")


@dataclass
class Run:
    environment: dict[str, str]  # the device, and the version of each library
    started: str
    budget: float
    metrics: list[str]
    versions: list[str]
    results: list[Result] = field(default_factory=list)

    def save(self, path: Path) -> None:
        stored = {"format": FORMAT, "version": FORMAT_VERSION, **dataclasses.asdict(self)}
        write_whole(path, json.dumps(stored, indent=1, allow_nan=False) + "\n")

    @classmethod
    def load(cls, path: Path) -> "Run":
        try:
            stored = json.loads(path.read_text(encoding="utf-8"))
        except (OSError, ValueError) as error:
            raise ValueError(f"cannot read {path}: {error}") from error
        if not isinstance(stored, dict) or stored.get("format") != FORMAT:
            raise ValueError(f"{path} was not written by `jaxshape bench --json`")
        if stored.get("version") != FORMAT_VERSION:
            raise ValueError(
                f"{path} has format version {stored.get('version')}, and this jaxshape reads version "
                f"{FORMAT_VERSION}: upgrade jaxshape, or run the benchmark again"
            )
        try:
            return cls(
                {key: str(value) for key, value in stored["environment"].items()},
                str(stored["started"]),
                float(stored["budget"]),
                [_one_of(metric, ("speed", "compile", "memory")) for metric in stored["metrics"]],
                [_one_of(version, VERSIONS) for version in stored["versions"]],
                [_result(result) for result in stored["results"]],
            )
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is damaged ({type(error).__name__}: {error})") from error


def _one_of(value: Any, choices: Any) -> Any:
    if value not in choices:
        raise ValueError(f"{value!r} is not one of {', '.join(choices)}")
    return value


def _result(stored: dict[str, Any]) -> Result:
    return Result(
        str(stored["suite"]),
        str(stored["name"]),
        _one_of(stored["status"], get_args(Status)),
        str(stored["message"]),
        str(stored["details"]),
        [str(note) for note in stored["notes"]],
        stored["max_error"],
        {version: _measurement(**figures) for version, figures in stored["measurements"].items()},
    )


def _measurement(seconds: Any, compile_seconds: Any, peak_bytes: Any) -> Measurement:
    return Measurement(
        None if seconds is None else Estimate(**{key: _duration(x) for key, x in seconds.items()}),
        None if compile_seconds is None else _duration(compile_seconds),
        None if peak_bytes is None else int(peak_bytes),
    )


def _duration(seconds: float) -> float:
    if not 0 < seconds < math.inf:
        raise ValueError(f"{seconds} is not a duration")
    return seconds
