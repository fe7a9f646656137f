"""Large intermediates between small values, for narrowing and for tight memory limits."""

import jax
import jax.numpy as jnp
from jax import lax

_LONG = (64, 67, 96, 101, 128)


def _table(draw):
    """A product of two thin matrices, after a few operations that each tie one axis together, or none."""
    left, right = (draw.array((draw.size(_LONG), 2)) for _ in range(2))
    table = jnp.sin(left @ right.T)
    for _ in range(draw.rng.integers(3)):
        axis = draw.choice([0, 1])
        table = draw.choice(
            [
                lambda x, axis: x.T,
                lambda x, axis: jax.nn.softmax(x, axis),
                lambda x, axis: x - x.mean(),
                lambda x, axis: jnp.cumsum(x, axis) / 8,
                lambda x, axis: jnp.flip(x, axis) * x,
                lambda x, axis: jnp.where(jnp.tri(*x.shape, dtype=bool), x, 0),
                lambda x, axis: x * jax.random.uniform(jax.random.key(axis), x.shape),
                lambda x, axis: jnp.stack([x, -x], axis + 1).max(axis + 1),
                lambda x, axis: lax.scan(lambda c, row: (c / 2 + row,) * 2, x[0] * 0, x, reverse=bool(axis))[1],
                lambda x, axis: lax.fori_loop(0, 2, lambda i, x: jnp.sin(x + i), x),
            ]
        )(table, axis)
    return table


def reduced_table(draw):
    table, axis = _table(draw), draw.choice([0, 1, None])
    reduce = draw.choice([jnp.mean, jnp.var, jax.nn.logsumexp, lambda x, axis: jnp.sum(x * x, axis) / 64])
    return reduce(table, axis), table @ draw.array((table.shape[1], 2)) / 64


def ranked_table(draw):
    """Products of halves are exact, so ties fall alike in any order."""
    left, right = (draw.fresh((draw.size(_LONG), 2)) for _ in range(2))
    table, axis = left @ right.T, draw.choice([0, 1])
    ranked = [
        table.argmin(axis),
        table.argmax(),
        lax.top_k(table, 3)[1],
        (table > 1).sum(axis),
        table.argsort(axis)[:1, :1],
    ]
    return draw.unshared([draw.choice(ranked), draw.choice(ranked)])


def few_rows(draw):
    table, at = _table(draw), draw.fresh((3,), "int32")
    return draw.choice([lambda: table[-1], lambda: table[:, 5:9], lambda: table[at], lambda: table[at[0], ::9]])()
