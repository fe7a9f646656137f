"""Python loops long enough to be rolled up. `test_reroll.py` has a generator of wilder ones."""

import jax.numpy as jnp


def python_loop(draw):
    trips, width = draw.choice([30, 36]), draw.choice([1, 3])
    state, table = draw.array((width,)), draw.fresh((37, width))
    row = draw.choice([lambda i: i, lambda i: trips - i, lambda i: i % 3])
    odd_trip, states = draw.choice([None, 0, 4, trips - 1]), []
    for i in range(trips):
        low, high = jnp.cos(state) / 2, table[row(i)] * (i % 4)
        state = high - low if i == odd_trip else low - high
        states.append(state)
    return draw.choice([jnp.stack, jnp.concatenate, sum, lambda states: states[-1]])(states)
