"""Loops whose bodies are random too, and calls that keep their contents from the rules."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxshape


def _decided(draw):
    """Choices that come out the same each time a body is traced."""
    seed = draw.rng.integers(2**31)

    def restart():
        rng = np.random.default_rng(seed)
        return lambda *options: options[rng.integers(len(options))]

    return restart


def _counted(draw, step, state, xs):
    """Runs `step(i, state, x)`, which gives the next state and an output. The counter may have any integer type."""
    length, dtype = len(xs), np.dtype(draw.choice(["int32"] * 4 + ["int8", "uint8", "uint32"]))
    first, stride = draw.choice([0, 0, 0, 1, 2, 120]), draw.choice([1, 1, 1, 2, -1])
    start, advance = dtype.type(first + (length - 1) * (stride < 0)), lambda i: i + stride if stride > 0 else i - 1
    options = {"reverse": draw.chance(0.3), "unroll": draw.choice([1, 1, 1, 2])}

    def with_counter(carry, x):
        state, y = step(*carry, x)
        return (advance(carry[0]), state), y

    def as_while():
        bound = draw.choice([length, length, draw.argument(np.int32(length))])
        goes_on = draw.choice([lambda c: c[0] < bound, lambda c: bound - 1 >= c[0]])
        return lax.while_loop(goes_on, lambda c: (c[0] + 1, with_counter(c[1], xs[c[0]])[0]), (0, (start, state)))

    def unrolled():
        ys, carry = [], state
        for i in range(length):
            carry, y = step(first + i, carry, xs[i])
            ys.append(y)
        return carry, jax.tree.map(lambda *rows: jnp.stack(rows), *ys)

    places = jnp.arange(length, dtype=dtype)[:: 1 if stride > 0 else -1] * abs(stride) + first
    forms = [
        *[lambda: lax.scan(with_counter, (start, state), xs, **options)] * 3,
        *[lambda: lax.scan(lambda state, x: step(x[0], state, x[1]), state, (places, xs), **options)] * 3,
        *[lambda: lax.fori_loop(first, first + length, lambda i, s: step(i, s, xs[i - first])[0], state)] * 2,
        *[as_while] * 2 * bool(length),
        *[unrolled] * (length > 20),
    ]
    return draw.choice(forms)()


def _some(draw, results):
    leaves = jax.tree.leaves(results)
    return draw.unshared([x for x in leaves if draw.chance(0.6)] or leaves)


def random_recurrence(draw):
    length, width, restart = draw.choice([0, 1, 2, 5, 12, 12, 24]), draw.choice([3, 64, 96]), _decided(draw)
    w, u = (draw.fresh((width, width)) / width for _ in range(2))
    v, xs = draw.fresh((width,)), draw.fresh((length, width))

    def step(i, state, x):
        pick, (h, other, total, weights) = restart(), state
        values, any_value = [v, x, x, h, h, other], lambda: pick(*values, values[-1], values[-1])
        operations = [
            *[lambda a, b: a @ pick(w, u, w.T), lambda a, b: jnp.tanh(pick(w, u) @ a + b), lambda a, b: a / 2 - b / 2],
            *[lambda a, b: jnp.sin(a * b), lambda a, b: jnp.concatenate([a, b]) @ jnp.concatenate([w, u])],
            lambda a, b: jnp.where(pick(i < 2, i >= 0, i > 124, i == 1, i <= length), a, b),
            lambda a, b: lax.cond(pick(i % 2 == 0, x[0] > 0), lambda: jnp.tanh(w @ u) @ a, lambda: b),
            lambda a, b: pick(jnp.diag(v), jnp.outer(v, v) / width, jnp.tri(width) / width, weights / 16) @ a / 2,
            lambda a, b: jnp.cos(a + xs[pick(i, i - 1, 0)]) if length else a,
            lambda a, b: a * jax.random.uniform(jax.random.fold_in(jax.random.key(0), i), a.shape),
        ]
        for _ in range(pick(1, 2, 3, 4)):
            values.append(pick(*operations)(any_value(), any_value()))
        summed = pick(total + any_value(), total - any_value(), any_value() + total + v, total / 2 + x, total)
        weights = pick(weights, weights + jnp.outer(any_value(), any_value()) / width)
        return (values[-1], any_value(), summed, weights), (any_value() @ w, pick(i, i * 2 - 1, total[0], h[0]))

    return _some(draw, _counted(draw, step, (v, draw.choice([v, -v]), jnp.zeros(width, v.dtype), w), xs))


def random_buffer(draw):
    rows, width, restart = draw.choice([8, 26, 64]), draw.choice([1, 16, 40]), _decided(draw)
    length, axis = draw.choice([3, rows - 2, rows]) if rows < 64 else 9, draw.choice([0, 0, 1])
    buffer, xs = draw.fresh((rows, width)[:: 1 - 2 * axis]), draw.fresh((length, width))
    at = lambda i: (slice(None),) * axis + (i,)

    def step(i, state, x):
        pick, (buffer, last) = restart(), state
        versions = [buffer]
        place = lambda: pick(i, i, i, i + 1, i + 1, i - 1, i + 2, rows - 1 - i, 2 * i, i % 3, (x[0] * 9).astype(int))

        def read():
            source, j = pick(*versions), jnp.asarray(place())
            return pick(
                *[lambda: source[at(j)]] * 3,
                lambda: source.at[at(j)].get(mode="fill", fill_value=1),
                lambda: lax.dynamic_slice_in_dim(source, j, 2, axis).sum(axis),
            )()

        def write():
            old, j, new = (
                versions[-1],
                jnp.asarray(place()),
                pick(jnp.sin, jnp.tanh, jnp.negative)(read() / 2 + pick(x, last / 2)),
            )
            marked = jnp.expand_dims(jnp.arange(rows) == j, 1 - axis)
            written = pick(
                *[lambda: getattr(old.at[at(j)], pick("set", "set", "add", "max"))(new, mode=pick("drop", "clip"))] * 3,
                lambda: lax.dynamic_update_index_in_dim(old, new, j, axis),
                lambda: jnp.where(marked, jnp.expand_dims(new, axis), old),
                lambda: old + jnp.zeros_like(old).at[at(j)].add(new),
            )()
            is_due = pick(x[0] > 0, i > 1)
            versions.append(
                pick(written, written, written, jnp.where(is_due, written, old), jnp.where(is_due, old, written))
            )
            return new

        news = [write() for _ in range(pick(1, 1, 2))]
        return (versions[-1], pick(read, news.pop)()), read()

    return _some(draw, _counted(draw, step, (draw.choice([buffer, jnp.zeros_like(buffer)]), xs[0]), xs))


def marked_calls(draw):
    wrap = draw.choice([jaxshape.keep, jaxshape.transform, jax.checkpoint, jax.custom_batching.sequential_vmap])
    a, v = draw.array((24, 24)), draw.array((24,))
    return wrap(lambda a, v: jax.nn.relu(a.T.T @ a @ v) * lax.stop_gradient(v))(a, v)
