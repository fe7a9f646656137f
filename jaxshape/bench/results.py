"""What a run of the harness found, and its stored form."""

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from jaxshape.system.files import write_whole
from jaxshape.system.stored import UnreadableError, from_json, read_stored
from jaxshape.tools.measure.metrics import Metric
from jaxshape.tools.measure.timing import Estimate, Measurement

FORMAT = "jaxshape-bench"
FORMAT_VERSION = 1

# The versions of a case, in the order of their columns, with their headings.
VERSIONS = {"jit": "jax.jit", "ours": "jaxshape", "expert": "expert", "enzyme": "Enzyme-JAX"}

WHOLE_SUITE = "*"  # stands for the cases of a file that cannot be imported


@dataclass
class Result:
    """One case. `message` says why it is not ok, and `details` holds a traceback or the process's output."""

    suite: str
    name: str
    status: Literal["ok", "wrong", "failed", "skipped"] = "ok"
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

    def figure(self, metric: Metric, version: str) -> Estimate | None:
        """Returns what was measured of one version, or the metric's floor if that is more."""
        found = metric.read(self.measurements.get(version, Measurement()))
        return Estimate.single(metric.floor) if found and found.value < metric.floor else found

    def ratio(self, metric: Metric, top: str, bottom: str) -> Estimate | None:
        numerator, denominator = self.figure(metric, top), self.figure(metric, bottom)
        return numerator / denominator if numerator and denominator else None


@dataclass
class Run:
    """One run of the harness: its settings, and the result of each case."""

    environment: dict[str, str]  # the device, and the version of each library
    started: str
    budget: float
    metrics: list[Literal["speed", "compile", "memory"]]
    versions: list[Literal["jit", "ours", "expert", "enzyme"]]
    results: list[Result] = field(default_factory=list)

    def save(self, path: Path) -> None:
        stored = {"format": FORMAT, "version": FORMAT_VERSION, **dataclasses.asdict(self)}
        write_whole(path, json.dumps(stored, indent=1, allow_nan=False) + "\n")

    @classmethod
    def load(cls, path: Path) -> "Run":
        try:
            return read_stored(path, FORMAT_VERSION, lambda stored: from_json(cls, stored), key="version")
        except UnreadableError as error:
            advice = "Save a run with `jaxshape bench --json`, or upgrade jaxshape if a later one wrote the file."
            raise ValueError(f"cannot read {path}, because {error}. {advice}") from error
