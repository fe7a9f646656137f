"""Operations that have a state and no operand, and random keys of each kind and under each setting."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import io_callback

_ticks = [0]


def _restart():
    _ticks[0] = 0


def _advance():
    _ticks[0] += 1
    return np.int32(_ticks[0])


def _tick():
    return io_callback(_advance, jax.ShapeDtypeStruct((), np.int32), ordered=True)


def _repeated(draw, step, state):
    """`step` some times over, in a form that rules copy, merge, inline, roll up or move work out of."""
    trips = draw.choice([1, 1, 2, 3, 12])
    bound, is_due = draw.argument(np.int32(trips)), draw.fresh((), "bool")
    scanned = lambda state, trips=trips: lax.scan(lambda x, _: (step(x), None), state, length=trips)[0]
    once, called = lambda x: scanned(x, 1), jax.jit(step)

    def unrolled(step, trips, state):
        for _ in range(trips):
            state = step(state)
        return state

    forms = [
        lambda: scanned(state),
        lambda: lax.fori_loop(0, bound, lambda _, x: step(x), state),
        lambda: lax.while_loop(lambda c: c[0] < trips, lambda c: (c[0] + 1, step(c[1])), (0, state))[1],
        lambda: unrolled(draw.choice([step, called, once]), draw.choice([2, 3, 30]), state),
        lambda: jax.tree.map(jnp.subtract, *map(draw.choice([called, once, scanned]), [state, state])),
        lambda: lax.fori_loop(0, trips, lambda i, x: lax.cond(is_due ^ (i > 0), step, called, x), state),
        lambda: lax.fori_loop(0, 2, lambda _, x: scanned(x), state),
    ]
    return draw.choice(forms)()


def counted_calls(draw):
    """Each call gives the number of calls so far, so one that is dropped, repeated or moved shows."""
    size = draw.choice([1, 3, 64])
    w, x = draw.fresh((size, size)) / size, draw.fresh((size,))
    steps = [
        lambda x: jnp.sin(x + _tick()),
        lambda x: (_tick(), jnp.cos(x))[1],
        lambda x: x / 2 + (_tick() - _tick()),
        lambda x: x / 2 + jnp.sin(w * _tick()) @ w[0],
        lambda x: (jnp.eye(size) / _tick() + w @ w.T / 8) @ x,
        lambda x: x.at[_tick() % size].add(1),
        lambda x: jnp.where(_tick() % 2, x, -x),
    ]
    io_callback(_restart, None, ordered=True)
    x = _repeated(draw, draw.choice(steps), x)
    return draw.unshared([_tick(), *[x] * draw.chance(0.8)])


def unkeyed_draws(draw):
    """`rng_uniform` has a state but no effect. All that is known is that no two draws are the same."""
    noise = lambda: lax.rng_uniform(np.float32(0), np.float32(1), (4,))
    once, called = lambda: lax.scan(lambda *_: (None, noise()), None, length=1)[1][0], jax.jit(lambda: noise())
    one, count = draw.choice([noise, once, called]), draw.choice([2, 3, 30])
    forms = [
        lambda: jnp.stack([one() for _ in range(count)]),
        lambda: lax.map(lambda _: one(), jnp.arange(count)),
        lambda: lax.fori_loop(0, count, lambda i, rows: rows.at[i].set(one()), jnp.zeros((count, 4), np.float32)),
        lambda: lax.map(lambda i: lax.cond(i > 0, one, called), jnp.arange(count)),
        lambda: jnp.broadcast_to(one(), (count, 4)),
    ]
    equal_pairs = lambda rows: (rows[:, None] == rows).all(-1).sum()
    form = draw.choice(forms)
    return draw.unshared(jax.jit(lambda: equal_pairs(form()))())  # no mutation looks into a `jit`


def keyed_draws(draw):
    impl = draw.choice(["threefry2x32", "threefry2x32", "rbg", "unsafe_rbg"])
    make, seed = draw.choice([jax.random.key, jax.random.key, jax.random.PRNGKey]), draw.fresh((), "uint32")
    rows, width, at = draw.choice([1, 5, 64]), draw.choice([1, 7, 64]), draw.fresh((3,), "int32")
    x, is_partitionable = draw.fresh((rows, width)), draw.chance(0.4)
    bits = lambda key, shape: (jax.random.bits(key, shape, np.uint32) >> 28).astype(x.dtype)
    sample = draw.choice([jax.random.uniform, bits, lambda key, shape: jax.random.bernoulli(key, 0.5, shape) * 1.0])
    row = lambda key: sample(key, (width,))

    def chained(key, _):
        key, subkey = jax.random.split(key)
        return key, row(subkey)

    def mixed(key):
        with jax.threefry_partitionable(not is_partitionable):
            other = sample(key, x.shape)
        return sample(key, x.shape) - other

    tables = [
        lambda key: sample(key, x.shape),
        lambda key: jax.vmap(row)(jax.random.split(key, rows)),
        lambda key: lax.map(row, jax.random.split(key, rows)),
        lambda key: lax.map(lambda i: row(jax.random.fold_in(key, i)), jnp.arange(rows)),
        lambda key: lax.scan(chained, key, length=rows)[1],
        lambda key: lax.map(lambda _: row(key), x),
        lambda key: jax.vmap(row)(jnp.broadcast_to(key, (rows, *key.shape))),
        mixed,
    ]
    with jax.default_prng_impl(impl), jax.threefry_partitionable(is_partitionable):
        table = draw.choice(tables)(make(seed)) * x
    readers = [lambda t: t, lambda t: t[-1], lambda t: t[at], lambda t: t[:, at[0]], lambda t: t[at, at], jnp.sum]
    return draw.unshared(draw.choice(readers)(table))
