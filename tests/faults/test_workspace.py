"""`memory_limit` counts what library kernels allocate by themselves: a limit is kept, or it is refused."""

import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import f32, python

import jaxshape
from jaxshape.compat import workspace as compat_workspace
from jaxshape.tools.measure.call import Call
from jaxshape.tools.measure.memory import can_measure_resident, resident_bytes, return_freed_memory_at_once

MIB = 2**20
SETUP = 4 * MIB  # what the docs allow XLA for the whole process


def _sorts_in_a_branch_of_a_loop(x):
    step = lambda row: lax.cond(row[0] < 9, lambda: jnp.argsort(row)[::2].sum(), lambda: 0)
    return lax.map(step, x)


# A function, the shape of its argument, and a limit in MiB that XLA's own buffers are within.
CASES = {
    "argsort": (lambda x: jnp.argsort(x)[::2].sum(), (2_000_000,), 20),
    "fft_of_prime_length": (lambda x: abs(jnp.fft.fft(x)).max(), (1_000_003,), 20),
    "top_k": (lambda x: lax.top_k(x, 10)[0], (8_000_000,), 2),
    "svd": (lambda x: jnp.linalg.svd(x)[0][0], (900, 900), 11),
    "rows_of_real_ffts": (lambda x: abs(jnp.fft.rfft(x)).max(), (16, 65_537), 10),
    "sorts_in_a_branch_of_a_loop": (_sorts_in_a_branch_of_a_loop, (2, 500_000), 9),
    "long_product": (lambda x: x[:64] @ x.T, (128, 65_536), 20),
}


def _accepted(fun, x, limit, **options):
    """The limit, or if it is refused the one that the refusal names, and the function lowered under that."""
    try:
        return limit, jaxshape.optimize(fun, memory_limit=limit, strict=True, **options).lower(x)
    except ValueError as refusal:
        limit = int(re.search(r"reach is (\d+) bytes", str(refusal))[1])
    return limit, jaxshape.optimize(fun, memory_limit=limit, strict=True, **options).lower(x)


def _limit_and_peak(fun, shape, mebibytes):
    x = jnp.asarray(np.random.default_rng(0).standard_normal(shape, np.float32))
    limit, lowered = _accepted(fun, x, mebibytes * MIB)
    compiled = lowered.compile()
    jax.block_until_ready(compiled(x))
    return limit, resident_bytes(Call(compiled, (x,)))


@pytest.fixture(scope="module")
def measured():
    """From a process of its own, since measuring changes the allocator for good."""
    done = python(__file__, XLA_FLAGS="")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.slow
@pytest.mark.skipif(not can_measure_resident(), reason="resident memory is measured on Linux, with glibc, on CPU")
@pytest.mark.parametrize("name", CASES)
def test_memory_limit_is_kept_or_refused(name, measured):
    limit, peak = measured[name]
    assert peak <= limit + SETUP, f"{peak / MIB:.0f} MiB under a limit of {limit / MIB:.0f}"


@pytest.mark.parametrize("mode", ["fused", "stepwise"])
def test_a_refusal_names_the_workspace(mode):
    top = jaxshape.optimize(lambda x: lax.top_k(x, 10), memory_limit="2MiB", mode=mode, disable="sorting")
    with pytest.raises(ValueError, match="the workspace of library kernels up to 32"):
        top(jnp.zeros(2**23))


def test_workspace_counts_where_nothing_is_compiled_on_trial(monkeypatch):
    monkeypatch.setattr("jaxshape.memory.limit.compiled_peak", lambda *_: None)
    fun = lambda x: lax.map(lambda row: abs(jnp.fft.rfft(row)).max(), x)
    assert _accepted(fun, f32(2, 2**19), 20 * MIB)[0] == 20 * MIB
    assert _accepted(fun, f32(2, 500_009), 20 * MIB)[0] > 30 * MIB  # which the FFT of this prime length takes


def test_an_unknown_custom_call_is_not_free():
    fun = lambda x: jax.pure_callback(np.sum, f32(), x)
    assert _accepted(fun, f32(2**22), MIB)[0] >= 16 * MIB


@pytest.mark.parametrize(("threads", "total"), [(1, 7), (2, 12), (8, 15)])
def test_only_independent_kernels_count_together(monkeypatch, threads, total):
    monkeypatch.setattr(compat_workspace, "thread_count", lambda: threads)
    steps = [("a", "", 4), ("between", "a", 0), ("b", ["between"], 7), ("c", "", 5), ("d", "", 3), ("e", "bcd", 6)]
    assert compat_workspace.concurrent_bytes(steps) == total


if __name__ == "__main__":
    return_freed_memory_at_once()
    print(json.dumps({name: _limit_and_peak(*case) for name, case in CASES.items()}))
