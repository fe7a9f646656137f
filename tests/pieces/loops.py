"""Loops and branches in every spelling, at sizes where the rules for them find a gain."""

import jax
import jax.numpy as jnp
from jax import lax

_REAL = ("float32",)


def _loop(draw, step, start, length, is_differentiable=True):
    """`step(i, state)` for i in range(length), or from the top down."""
    spelling = draw.choice(["fori", "scan", "reverse", "counter", *([] if is_differentiable else ["while"])])
    if spelling == "fori":
        return lax.fori_loop(0, length, step, start)
    if spelling == "while":
        return lax.while_loop(lambda c: c[0] < length, lambda c: (c[0] + 1, step(*c)), (0, start))[1]
    if spelling == "counter":
        return lax.scan(lambda c, _: ((c[0] - 1, step(*c)), None), (length - 1, start), length=length)[0][1]
    return lax.scan(lambda c, i: (step(i, c), None), start, jnp.arange(length), reverse=spelling == "reverse")[0]


def invariant_work(draw):
    x, length = draw.any_array(dtypes=_REAL), draw.size((0, 1, 3))
    scale = draw.array(x.shape)
    step = lambda i, c: (jnp.sin(c[0] + jnp.tanh(scale) * c[1]), c[1], c[2] + i, jnp.cos(scale))
    return _loop(draw, step, (x, scale, 0, x), length)[:: draw.choice([1, 2, 3])]


def recurrent_network(draw):
    length, width = draw.size((2, 12, 12)), 96
    w, u, xs = draw.fresh((width, width)) / 64, draw.fresh((width, width)) / 64, draw.fresh((length, width))
    reverse = draw.chance(0.5)

    def run(w):
        def step(state, x):
            h = jnp.tanh(x @ w + state[0] @ u)
            return (h, state[1] + jnp.sum(jnp.tanh(h @ w))), h @ u

        (_, total), ys = lax.scan(step, (xs[0], 0.0), xs, reverse=reverse)
        return total + jnp.sum(ys**2)

    return jax.grad(run)(w) if draw.chance(0.5) else run(w)


def gated_network(draw):
    batch, width = draw.size((1, 4)), 96
    w, u = (draw.fresh((width, 3 * width)) / 64 for _ in "wu")
    splits = draw.chance(0.5)

    def step(h, x):
        both = x @ w + h @ u
        keep, gate, new = jnp.split(both, 3, 1) if splits else (both[:, at::3] for at in range(3))
        return jax.nn.sigmoid(keep) * h + jax.nn.sigmoid(gate) * jnp.tanh(new), both

    xs = draw.fresh((draw.size((2, 12)), batch, width))
    return lax.scan(step, xs[0], xs, reverse=draw.chance(0.5))


def noise_in_loop(draw):
    key = jax.random.key(draw.fresh((), "uint32"), impl=draw.choice(["threefry2x32"] * 3 + ["rbg"]))
    folds = draw.chance(0.5)

    def step(i, state):
        key, x = state
        key, subkey = (key, jax.random.fold_in(key, i)) if folds else jax.random.split(key)
        return key, x / 2 + jax.random.uniform(subkey, x.shape)

    key, x = _loop(draw, step, (key, draw.fresh((3,))), 9)
    return jax.random.key_data(key), x


def many_carries(draw):
    count, shape = draw.size((8, 9)), draw.shape((0, 1))
    gains, reach = draw.fresh((count, *shape)), draw.size((0, 1, 2))

    def step(i, states):
        pull = sum(states) / 16 if reach == 2 else 0.5
        return [jnp.sin(s * gains[k] + states[k - reach] / 4 + pull) for k, s in enumerate(states)]

    return _loop(draw, step, list(draw.fresh((count, *shape))), 3)


def history_buffer(draw):
    rows, lag, ahead, axis = 24, draw.size((0, 1, 2)), draw.size((0, 1, 3)), draw.size((0, 1))
    at = lambda i: (slice(None),) * axis + (i,)
    method, first = draw.choice(["set", "add"]), draw.size((0, 2, 2))

    def step(i, state):
        buffer, total = state
        old = buffer[at(i + first - lag)]
        buffer = getattr(buffer.at[at(i + first + ahead)], method)(jnp.sin(old) + 1)
        return buffer, total / 2 + old + buffer[at(i + first)]

    buffer = draw.fresh((rows, 16)[:: 1 - 2 * axis])
    return _loop(draw, step, (buffer, jnp.zeros(16)), draw.size((14, 19, 22)))


def scattered_buffer(draw):
    """Indices may be negative or out of range."""
    places = draw.fresh((6, 3), "int32") * 30
    mode, spelling = draw.choice(["drop", "clip"]), draw.size((0, 1, 2))

    def step(state, at):
        buffer, old = state, state[at[0]]
        where = at[1] if spelling else at[1] + jnp.arange(2)
        new = buffer.at[where].add(jnp.cos(old), mode=mode)
        return (jnp.where(at[2] > 0, new, buffer) if spelling == 2 else new), old

    return lax.scan(step, draw.fresh((100, 4)), places)


def batched_while(draw):
    stops, starts = draw.fresh((3,), "int32") + 2, draw.fresh((3,), "int32") if draw.chance(0.5) else 0

    def run(stop, start, y):
        def step(state):
            t, y, log = state
            return t + 1, y * 2 + log[t - 1], log.at[t].set(y)

        return lax.while_loop(lambda c: c[0] < stop, step, (start, y, jnp.zeros(128, y.dtype)))

    return jax.vmap(run, (0, 0 if jnp.ndim(starts) else None, 0))(stops, starts, draw.fresh((3,), "int32"))


def batched_branch(draw):
    xs, choices = draw.fresh((6, 8)), draw.fresh((6,), "int32")
    weights = [draw.array((8, 8)) / 4 for _ in range(draw.size((2, 3)))]
    one = lambda weights, k, x: lax.switch(k, [lambda x, w=w: jnp.tanh(x @ w) for w in weights], x)
    total = lambda weights: jnp.sum(jax.vmap(one, (None, 0, 0))(weights, choices, xs) ** 2)
    return jax.grad(total)(weights) if draw.chance(0.5) else total(weights)


def structured_steps(draw):
    spread = draw.choice(
        [jnp.diag, lambda g: jnp.outer(g, g) / 64, lambda g: jnp.kron(jnp.eye(16), g[:9].reshape(3, 3))]
    )
    gains, start = draw.fresh((3, 48)), draw.fresh((48,))
    total = lambda gains: _loop(draw, lambda i, h: jnp.sin(spread(jnp.cos(gains[i] + h)) @ h), start, 3).sum()
    return jax.grad(total)(gains)
