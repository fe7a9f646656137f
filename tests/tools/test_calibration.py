"""The rates of the cost model are data, which the calibration measures and stores."""

import json
import shutil

import jax
import pytest

from jaxshape.backends import cost
from jaxshape.bench import calibrate


@pytest.fixture
def rates_file(tmp_path, monkeypatch):
    path = tmp_path / "rates.json"
    shutil.copy(cost.RATES_FILE, path)
    monkeypatch.setattr(cost, "RATES_FILE", path)
    return path


def model_for(platform):
    return cost.model_for.__wrapped__(platform)


def test_a_rate_is_the_slope_and_not_the_cost_of_a_call(monkeypatch):
    monkeypatch.setattr(calibrate, "_timer", lambda _, n: lambda: 5.0 + 3 * n)
    probe = calibrate.Probe(lambda n: (None, n), lambda n: 2 * n, (10, 20))
    assert calibrate.seconds_per_unit({"byte": probe}, 0) == {"byte": 1.5}


def test_noise_is_an_error_and_not_a_rate(monkeypatch):
    monkeypatch.setattr(calibrate, "_timer", lambda _, n: lambda: 1 / n)
    with pytest.raises(RuntimeError, match="idle machine"):
        calibrate.seconds_per_unit({"byte": calibrate.Probe(lambda n: (None, n), float, (10, 20))}, 0)


def test_the_probes_trace_and_give_rates_that_the_model_has():
    probes = calibrate.probes()
    for probe in probes.values():
        jax.eval_shape(*probe.program(probe.sizes[0]))
    assert calibrate.rates_from(dict.fromkeys(probes, 1.0)).keys() <= model_for("tpu").rates.keys()


def test_stored_rates_calibrate_one_platform_and_leave_the_others(rates_file):
    on_cpu = model_for("cpu").rates
    assert not model_for("cuda").is_calibrated
    calibrate.store(rates_file, "cuda", "0.10", {"bytes": 3e12})
    assert model_for("cuda").is_calibrated
    assert model_for("cuda").rates["bytes"] == 3e12
    assert model_for("cpu").rates == on_cpu


def test_a_version_takes_the_rates_of_the_newest_that_is_not_newer(rates_file):
    for version, rate in (("0.1", 1), ("0.9", 2), ("99.0", 3)):
        calibrate.store(rates_file, "tpu", version, {"flops": rate})
    assert model_for("tpu").rates["flops"] == 2


def test_another_format_is_refused(rates_file):
    rates_file.write_text(json.dumps({"format": 2}))
    with pytest.raises(ValueError, match="format 2"):
        model_for("cpu")
