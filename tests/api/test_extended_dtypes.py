"""Values of an extended dtype, which has no `itemsize` or `kind`, pass through every step as they do under `jit`."""

import dataclasses
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax._src import core, dtypes, earray, sharding_impls
from jax._src.interpreters import pxla
from support import assert_close, draw, fired

import jaxshape


def _result_handler(aval, sharding, committed):
    stored = pxla.global_result_handlers[core.ShapedArray](
        core.physical_aval(aval), sharding_impls.physical_sharding(aval, sharding), committed
    )
    return stored.wrap(lambda words: earray.EArray(aval, words))


@dataclasses.dataclass(frozen=True)
class Pair(dtypes.ExtendedDType):
    """Stored as two 32-bit words."""

    type = dtypes.extended
    name = "pair"
    _rules = types.SimpleNamespace(
        physical_element_aval=lambda _: core.ShapedArray((2,), np.dtype("uint32")),
        global_sharded_result_handler=_result_handler,
        allow_conversion=True,
    )


KINDS = {
    "pair": (lambda words: lax.convert_element_type(words, Pair()), lambda x: lax.convert_element_type(x, "uint32")),
    "key": (jax.random.wrap_key_data, jax.random.key_data),
}
WORDS = np.arange(64 * 64 * 2, dtype="uint32").reshape(64, 64, 2)
A, V = draw("f32[256, 256]", "f32[256]")
ROWS = np.array([3, 1, 4, 1])


def _unrolled(x, _):
    row = x[0]
    for i in range(1, 64):
        row = lax.select(V[:64] > i / 64, x[i], row[::-1])
    return row


def _written_in_a_loop(x, i):
    write = lambda k, x: lax.cond(k > i, lambda: lax.dynamic_update_slice(x, x[:1, ::-1], (k, 0)), lambda: x)
    return lax.fori_loop(0, 8, write, x)


PROGRAMS = {
    "identity": lambda x, _: x,
    "select": lambda x, _: lax.select(jnp.tri(64, dtype=bool), x, lax.transpose(x, (1, 0)))[5],
    "select by a mask of one row": lambda x, i: lax.select(lax.broadcasted_iota(int, x.shape, 0) == i, x, x[::-1]),
    "transpose": lambda x, _: lax.transpose(lax.transpose(x, (1, 0))[:7], (1, 0)),
    "reshape": lambda x, _: lax.reshape(lax.reshape(x, (16, 256)), (4096,))[5:9],
    "broadcast": lambda x, _: lax.broadcast(x[0], (64, 3))[:, 1],
    "slices": lambda x, i: lax.dynamic_slice(x[1:, ::2][2:], (i, i), (3, 3)),
    "concatenate": lambda x, _: lax.concatenate([x[:9], x[20:], x[9:20]], 0)[3:30],
    "gather": lambda x, _: x[::-1][ROWS, ROWS][ROWS[:2]],
    "scatter": lambda x, i: x.at[ROWS[:3]].set(x[9:12]).at[i].set(x[0])[ROWS],
    "scan": lambda x, _: lax.scan(lambda last, row: (row, last[::-1]), x[0], x)[1][-1],
    "while": lambda x, i: lax.while_loop(lambda s: s[0] < 5, lambda s: (s[0] + 1, s[1][::-1]), (i, x))[1],
    "cond": lambda x, i: lax.cond(i > 1, lambda: x[0], lambda: x[:, 1]),
    "vmap of cond": lambda x, _: jax.vmap(lambda row, p: lax.cond(p, lambda: row, lambda: x[0]))(x, V[:64] > 0),
    "vmap of slices": lambda x, _: jax.vmap(lambda i: lax.dynamic_slice(x, (i, i), (2, 2)))(ROWS),
    "checkpoint": lambda x, _: jax.checkpoint(jax.jit(lambda x: x[::-1]))(x),
    "Python loop": _unrolled,
    "writes in a loop": _written_in_a_loop,
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", PROGRAMS)
def test_results_are_those_of_jit_and_the_rest_is_still_rewritten(name, kind):
    wrap, unwrap = KINDS[kind]
    fun = lambda words, i, a, v: (unwrap(PROGRAMS[name](wrap(words), i)), a @ a @ v)
    got, want = jaxshape.optimize(fun, strict=True)(WORDS, 2, A, V), jax.jit(fun)(WORDS, 2, A, V)
    np.testing.assert_array_equal(got[0], want[0])
    assert_close(got[1], want[1])
    assert fired(fun, WORDS, 2, A, V)


@pytest.mark.parametrize("options", [{"memory_limit": "300KiB"}, {"mode": "stepwise"}, {"check": True}], ids=str)
def test_options(options):
    wrap, unwrap = KINDS["pair"]
    fun = lambda words, a: (unwrap(PROGRAMS["scan"](wrap(words), 0)), jnp.tanh(a[:, :4] @ a[:4]).max(1))
    got, want = jaxshape.optimize(fun, strict=True, **options)(WORDS, A), jax.jit(fun)(WORDS, A)
    np.testing.assert_array_equal(got[0], want[0])
    assert_close(got[1], want[1])


def test_an_argument_counts_by_its_stored_size():
    pairs = jax.ShapeDtypeStruct((2**23,), Pair())
    jaxshape.optimize(lambda x: x[::-1], strict=True).lower(pairs)
    jaxshape.optimize(lambda x: x[::-1], strict=True, memory_limit="66MiB").lower(pairs)
    with pytest.raises(ValueError, match="the results take 64"):
        jaxshape.optimize(lambda x: x[::-1], strict=True, memory_limit="63MiB").lower(pairs)
