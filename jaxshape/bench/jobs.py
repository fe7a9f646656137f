"""All that runs a user's code or starts a backend. Each job here is given a process of its own."""

import contextlib
import functools
import importlib.metadata
import math
import os
import platform
import re
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxshape
from jaxshape.api.options import parse
from jaxshape.bench import suites
from jaxshape.bench.isolation import Announce, summarize
from jaxshape.bench.results import VERSIONS, Result
from jaxshape.rewrite.fallback import as_written
from jaxshape.tools.measure import memory
from jaxshape.tools.measure.call import Call, donates, jit_options, untraced, warm_shared_caches
from jaxshape.tools.measure.error import largest_difference
from jaxshape.tools.measure.timing import Measurement, time_in_turns


def describe_environment(announce: Announce) -> dict[str, str]:
    announce("starting the backend")
    device = jax.devices()[0]
    is_cpu = device.platform == "cpu"
    environment = {
        "device": _processor() if is_cpu else f"{jax.device_count()} x {device.device_kind}",
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
    }
    for library in ("jax", "jaxlib", "jaxshape", "enzyme-ad"):
        for distribution in importlib.metadata.distributions(name=library):
            environment.setdefault(library, distribution.version)
    environment["memory"] = "resident" if memory.can_measure_resident() else "as planned by XLA"
    switches = ("XLA_FLAGS", "JAX_ENABLE_X64", "JAXSHAPE_DISABLE")
    return environment | {name: os.environ[name] for name in switches if os.environ.get(name)}


def list_cases(path: Path, announce: Announce) -> list[str]:
    announce(f"importing {path.name}")
    return list(suites.load_cases(path))


def check_and_time(
    path: Path, name: str, versions: Sequence[str], metrics: Sequence[str], budget: float, announce: Announce
) -> Result:
    """Compiles each version, checks its results against those of `jax.jit`, and times them in turns."""
    jax.config.update("jax_enable_compilation_cache", False)
    case = _build(path, name, announce)
    if "compile" in metrics:
        announce("tracing")
        with as_written():
            warm_shared_caches(case.plain, tuple(case.args), {}, case.options)

    result, calls, compile_seconds = Result(path.stem, name), {}, {}
    for version in (x for x in versions if x != "expert" or case.expert is not None):
        announce(f"compiling {VERSIONS[version]}")
        if "compile" in metrics:
            _decorator(version)(lambda x: x @ x + 1)(np.eye(2))  # loads the compiler
        calls[version] = _call(case, version)
        with warnings.catch_warnings(record=True) as caught, _lowering(version):
            got, compile_seconds[version] = calls[version].outcome()
        if version == "jit":
            want = got
        difference = largest_difference(got, want)
        if version == "ours":
            result.notes += [summarize(w.message) for w in caught if isinstance(w.message, Warning)]
            result.max_error = difference.error if math.isfinite(difference.error) else None
        if difference.error > case.rtol and version == "enzyme":
            result.notes.append(f"{VERSIONS[version]} is wrong: {difference.description}")
            del calls[version]
        elif difference.error > case.rtol:
            result.status, result.message = "wrong", f"{VERSIONS[version]}: {difference.description}"
            return result
    del got, want

    announce("timing " + ", ".join(VERSIONS[version] for version in calls))
    timers = {version: call.seconds for version, call in calls.items()}
    seconds = time_in_turns(timers, budget) if "speed" in metrics else {}
    for version in calls:
        first = compile_seconds[version] if "compile" in metrics else None
        result.measurements[version] = Measurement(seconds.get(version), first)
    return result


def measure_memory(
    path: Path, name: str, versions: Sequence[str], announce: Announce
) -> tuple[dict[str, int | None], int | None]:
    """The peak of each version, and the case's `memory_limit` in bytes."""
    memory.return_freed_memory_at_once()
    case = _build(path, name, announce)
    peaks: dict[str, int | None] = {}
    for version in versions:
        announce(f"measuring the memory of {VERSIONS[version]}")
        call = _call(case, version)
        with _lowering(version):
            if memory.can_measure_resident():
                call.seconds()  # compiles
                peaks[version] = memory.resident_bytes(call)
            else:
                peaks[version] = memory.planned_bytes(call)
    return peaks, parse(case.options)[0].memory_limit


def _build(path: Path, name: str, announce: Announce) -> Any:
    announce("building the case")
    case = suites.load_cases(path)[name]()
    if not all(hasattr(case, field) for field in ("plain", "args", "expert", "rtol", "options")):
        raise TypeError(f"{name}() returns a {type(case).__name__}: return a Case, or name it _{name}")
    if not isinstance(case.args, tuple | list):
        raise TypeError(f"the args of a Case must be a tuple, not a {type(case.args).__name__}")
    jax.block_until_ready(case.args)
    return case


def _call(case: Any, version: str) -> Call:
    function = untraced(case.expert if version == "expert" else case.plain)
    options = case.options if version == "ours" else jit_options(case.options)
    return Call(_decorator(version)(function, **options), tuple(case.args), donates=donates(options))


def _lowering(version: str) -> contextlib.AbstractContextManager[None]:
    """The context in which a version is lowered.

    Only ours may be rewritten, even if the case calls optimized functions.
    """
    return contextlib.nullcontext() if version == "ours" else as_written()


@functools.cache
def _decorator(version: str) -> Callable[..., Any]:
    if version == "enzyme":
        enzyme = importlib.import_module("enzyme_ad.jax")
        pipeline = enzyme.JaXPipeline(enzyme.full_optimization_pass_pipeline())
        rewrite = enzyme.enzyme_jax_ir(pipeline_options=pipeline)
        return lambda function, **options: jax.jit(rewrite(function), **options)
    return jaxshape.optimize if version == "ours" else jax.jit


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    models = re.findall(r"^model name\s*: (.+)", info.read_text(), re.MULTILINE) if info.exists() else []
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return f"{models[0] if models else platform.processor() or 'CPU'}, {cores} cores"
