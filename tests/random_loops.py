"""Random Python loops. Their values are small integers, so that every result must be equal to the last bit."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

WIDTH = 3
MOST_TRIPS = 16


def _bounded(x):
    return x - 7 * jnp.round(x / 7 + 0.01)


class Trip:
    """What a step of the body can read and write."""

    def __init__(self, run, index, values):
        self.run, self.index, self.values = run, index, values

    def pick(self, rng):
        return self.values[rng.integers(len(self.values))]


def arithmetic(trip, rng):
    a, b = trip.pick(rng), trip.pick(rng)
    return [lambda: a - b, lambda: _bounded(a * b), lambda: jnp.maximum(a, b), lambda: jax.nn.relu(a) - b][
        rng.integers(4)
    ]()


def constant(trip, rng):
    i = trip.index
    return trip.pick(rng) + [i, i % 3, float(i // 2), np.arange(WIDTH, dtype="f") * (i % 4), 2][rng.integers(5)]


def static_index(trip, rng):
    i, n, table = trip.index, trip.run.trips, trip.run.table
    row = [i, n - i, i + 1, 2 * i, i % 3, i * i % n, 0][rng.integers(7)]
    ways = [lambda: table[row], lambda: table.T[:, row], lambda: table.ravel()[row : row + WIDTH]]
    return trip.pick(rng) + [*ways, lambda: trip.run.rows[row], lambda: table[row, 1]][rng.integers(5)]()


def layer(trip, rng):
    weights = trip.run.weights
    return _bounded(trip.pick(rng) @ weights[[trip.index, trip.index // 2, 0][rng.integers(3)] % len(weights)])


def earlier_trip(trip, rng):
    past = trip.run.past
    back = [1, 2, 3, 7, len(past), len(past) // 2][rng.integers(6)]
    return trip.pick(rng) - past[max(len(past) - max(back, 1), 0)]


def buffer(trip, rng):
    run, row = trip.run, [trip.index, trip.run.trips - trip.index, trip.index // 2][rng.integers(3)]
    at, value = run.buffer.at[row], trip.pick(rng)
    ways = [lambda: at.set(value), lambda: at.add(value), lambda: run.buffer.at[row, 1].set(value[0])]
    run.buffer = [*ways, lambda: lax.dynamic_update_slice(run.buffer, value[None], (row, 0))][rng.integers(4)]()
    return run.buffer[trip.index] if rng.random() < 0.3 else value


def several_results(trip, rng):
    a, b = trip.pick(rng), trip.pick(rng)
    if rng.random() < 0.5:
        return jnp.split(jnp.concatenate([a, b]), [1, 1 + WIDTH])[1]
    return lax.sort((lax.stop_gradient(a), b), num_keys=1)[1]


def random_draw(trip, rng):
    run = trip.run
    run.key, key = (
        jax.random.split(run.key) if rng.random() < 0.5 else (run.key, jax.random.fold_in(run.key, trip.index))
    )
    return trip.pick(rng) + jax.random.bits(key, (WIDTH,), "uint8") % 4


def branch(trip, rng):
    a = trip.pick(rng)
    return lax.cond(a[0] > 0, jnp.negative, jnp.flip, a)


def inner_loop(trip, rng):
    a = trip.pick(rng)
    for j in range(rng.choice([2, 8])):
        a = _bounded(a * trip.run.table[(trip.index + j) % trip.run.trips] + j)
    return a


STEPS = [arithmetic, arithmetic, constant, static_index, static_index, layer, earlier_trip, buffer]
STEPS += [several_results, random_draw, branch, inner_loop]


class RandomLoop:
    """In its odd trips, if it has any, one step reads other values or is another step."""

    def __init__(self, seed):
        self.seed = seed
        rng = np.random.default_rng(seed)
        self.trips, self.carries = int(rng.integers(8, MOST_TRIPS + 1)), int(rng.integers(0, 4))
        self.body = [(STEPS[rng.integers(len(STEPS))], rng.integers(2**31)) for _ in range(rng.integers(3, 8))]
        last = self.trips - 1
        self.odd_trips = [(), (), (0,), (last,), (0, last), (last // 2,), range(0, last, 2), range(2, last, 3)][
            rng.integers(8)
        ]
        self.odd_place = rng.integers(len(self.body))
        self.odd_step = (self.body[self.odd_place][0] if rng.random() < 0.7 else arithmetic), rng.integers(2**31)
        self.join = rng.integers(7)

    def __repr__(self):
        return f"RandomLoop({self.seed}): {[step.__name__ for step, _ in self.body]}, odd in {self.odd_trips}"

    def arguments(self):
        rng = np.random.default_rng(self.seed)
        draw = lambda *shape: jnp.asarray(rng.integers(-2, 3, shape), jnp.float32)
        return draw(WIDTH), draw(2 * MOST_TRIPS + 1, WIDTH), [draw(WIDTH, WIDTH) for _ in range(self.trips)]

    def __call__(self, start, table, weights):
        self.table, self.weights, self.rows = table, weights, list(table)
        self.key, self.buffer, self.past = jax.random.key(0), jnp.zeros((MOST_TRIPS + 1, WIDTH)), [start]
        carries = [start * k for k in range(self.carries)]
        for index in range(self.trips):
            trip = Trip(self, index, [start, *carries])
            for place, step in enumerate(self.body):
                make, seed = self.odd_step if place == self.odd_place and index in self.odd_trips else step
                trip.values.append(make(trip, np.random.default_rng(seed)))
            carries = [_bounded(x) for x in trip.values[len(trip.values) - self.carries :]]
            self.past.append(_bounded(trip.values[-1] + trip.values[-2]))
        joins = [jnp.stack, jnp.array, jnp.concatenate, sum, list, lambda xs: jnp.stack(xs[::-1], 1), lambda xs: xs[-3]]
        return carries, self.buffer, joins[self.join](self.past)

    def gradient(self, *arguments):
        """Of a sum of the results. It stays exact only while it is small, so compare it with a tolerance."""
        return jax.grad(lambda *xs: sum(x.sum() for x in jax.tree.leaves(self(*xs))), (0, 1, 2))(*arguments)
