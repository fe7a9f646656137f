"""The long runs reach into the package, and CI does not run them in full. Short ones keep them working."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_differential_run(tmp_path):
    script, log = Path(__file__).parent / "long" / "differential.py", tmp_path / "log"
    environment = {name: value for name, value in os.environ.items() if name != "XLA_FLAGS"}  # it sets its own
    command = [sys.executable, script, "--count=60", f"--log={log}"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    agreed = [x["trial"] for x in map(json.loads, log.read_text().splitlines()) if x["outcome"] == "agreed"]
    assert all(any(option in trial for trial in agreed) for option in ("close calls", "small cache", "disable"))


@pytest.mark.slow
def test_the_hunt_for_slowdowns_finds_programs_with_a_rewrite():
    script = Path(__file__).parents[1] / "benchmarks" / "hunter" / "hunt.py"
    command = [sys.executable, script, "--first=2", "--count=3"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert "3 programs up to seed" in done.stdout, done.stdout + done.stderr
