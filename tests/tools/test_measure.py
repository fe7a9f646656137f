import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxshape.system.units import format_bytes, format_number, format_seconds
from jaxshape.tools.measure import memory
from jaxshape.tools.measure.call import Call, donates, untraced
from jaxshape.tools.measure.error import largest_difference
from jaxshape.tools.measure.timing import MIN_ROUNDS, Estimate, time_in_turns


@pytest.mark.parametrize("count", [MIN_ROUNDS, 7, 9, 17, 40, 101, 500])
def test_the_interval_holds_the_median_with_95_percent_confidence(count):
    estimate = Estimate.median_of(range(count))
    missed = 2 * sum(math.comb(count, k) for k in range(estimate.low + 1)) / 2**count
    assert 0.001 < missed <= 0.05
    assert estimate.value == (estimate.low + estimate.high) / 2 == (count - 1) / 2


def test_a_ratio_joins_the_opposite_ends():
    assert Estimate(6, 4, 8) / Estimate(2, 1, 4) == Estimate(3, 1, 8)


def test_calls_take_turns_in_a_changing_order():
    log = []
    timers = {
        key: lambda key=key, time=time: log.append(key) or time
        for key, time in zip("abc", (1, 2, 3), strict=True)
    }
    assert time_in_turns(timers, budget=0) == {key: Estimate(n, n, n) for n, key in enumerate("abc", 1)}
    assert "".join(key for key, _ in itertools.groupby(log)) == "abcbcacab" * 2


@pytest.mark.parametrize(
    ("got", "want", "error"),
    [
        ([1.0, 4.5], [1.0, 4.0], 0.125),
        ([np.nan, -np.inf, 3.0], [np.nan, -np.inf, 2.0], 0.5),
        ([1j], [2j], 0.5),
        ([], [], 0),
        ([0.0], [0.0], 0),
        ([1e-9], [0.0], math.inf),
        ([np.nan, 1.0], [1.0, 1.0], math.inf),
        ([np.inf], [-np.inf], math.inf),
        ([2**30 + 1], [2**30], math.inf),
        ([1], [1.0], math.inf),
        ([[1.0]], [1.0], math.inf),
    ],
)
def test_error_is_a_share_of_the_largest_finite_value(got, want, error):
    assert largest_difference(jnp.array(got), jnp.array(want)).error == error


def test_the_worst_output_is_named():
    one, key = jnp.ones(2, jnp.bfloat16), jax.random.key(0)
    assert largest_difference([key, 2 * one, 4 * one], [key, one, one]) == (
        3,
        "output 2 is off by 3, in values of up to 1",
    )
    assert largest_difference(jax.random.key(1), key).error == math.inf
    assert largest_difference([one], (one,)).error == math.inf


def test_a_call_leaves_donated_arrays_and_refs_as_they_were():
    def bump(x, ref):
        ref[...] += 1
        return x + 1

    x, ref = jnp.zeros(3), jax.new_ref(jnp.zeros(()))
    call = Call(jax.jit(bump, donate_argnames="x"), (x,), {"ref": ref}, donates({"donate_argnames": "x"}))
    call.seconds()
    (result, [left_in_ref]), _ = call.outcome()
    assert (result.tolist(), left_in_ref) == ([1, 1, 1], 1)
    assert (x.tolist(), ref[...]) == ([0, 0, 0], 0)


def test_an_untraced_function_is_traced_again():
    traces = []

    def scale(x, factor):
        traces.append(factor)
        return factor * x

    for _ in range(2):
        assert jax.jit(untraced(scale), static_argnames="factor")(1, 2) == 2
    assert traces == [2, 2]


def test_memory_counts_results_but_not_arguments():
    size = 48 * 2**20  # over the largest block that glibc keeps for reuse
    call = Call(jax.jit(jnp.negative), (jnp.ones(size // 4).block_until_ready(),))
    call.seconds()
    assert memory.planned_bytes(call) == size
    if memory.can_measure_resident():
        assert memory.resident_bytes(call) == pytest.approx(size, rel=0.2)


def test_figures_have_three_digits_and_a_unit():
    assert [format_number(x) for x in (0.0123, 0.5, 9.999, 31.42, 1234.4)] == [
        "0.012",
        "0.50",
        "10.0",
        "31.4",
        "1234",
    ]
    assert [format_seconds(x) for x in (2.5e-6, 0.0314, 12)] == ["2.50 us", "31.4 ms", "12.0 s"]
    assert [format_bytes(x) for x in (0, 1536, 2**30)] == ["0 B", "1.50 KiB", "1.00 GiB"]
