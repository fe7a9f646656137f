"""More loops and branches as they are commonly written. Each needs a rule that no other workload does."""

import jax
import jax.numpy as jnp
from case import Case, integers, normal, weights
from jax import lax


def cache_written_through_a_mask():
    """where(arange(n) == t, row, cache) goes over the whole cache -> write row t."""

    def run(write):
        def decode(w, h):
            def step(state, t):
                h = jnp.tanh(state[0] @ w)
                return (h, write(state[1], t, h)), None

            return lax.scan(step, (h, jnp.zeros((512, 64))), jnp.arange(512))[0]

        return decode

    plain = run(lambda cache, t, row: jnp.where(jnp.arange(512)[:, None] == t, row, cache))
    return Case(plain, (weights(64, 64), normal(64)), run(lambda cache, t, row: cache.at[t].set(row)))


def _readout(plain):
    def expert(u, w, xs):
        return lax.scan(lambda h, x: (jnp.tanh(h @ u + x),) * 2, jnp.zeros(128), xs)[1] @ w

    return Case(plain, (weights(128, 128), weights(128, 2000), normal(200, 128)), expert)


def readout_inside_scan():
    """Each step projects its state onto the vocabulary -> one product after the loop."""

    def plain(u, w, xs):
        return lax.scan(lambda h, x: (h := jnp.tanh(h @ u + x), h @ w), jnp.zeros(128), xs)[1]

    return _readout(plain)


def readout_into_a_buffer():
    """The same, where each step writes its row of a carried array."""

    def plain(u, w, xs):
        def step(t, state):
            h = jnp.tanh(state[0] @ u + xs[t])
            return h, state[1].at[t].set(h @ w)

        return lax.fori_loop(0, len(xs), step, (jnp.zeros(128), jnp.zeros((len(xs), 2000))))[1]

    return _readout(plain)


def recurrence_as_a_while_loop():
    """A while_loop that only counts -> a scan, whose inputs are projected before it."""

    def plain(w, u, xs):
        step = lambda c: (c[0] + 1, jnp.tanh(xs[c[0]] @ w + c[1] @ u))
        return lax.while_loop(lambda c: c[0] < len(xs), step, (0, jnp.zeros(64)))[1]

    def expert(w, u, xs):
        return lax.scan(lambda h, x: (jnp.tanh(x + h @ u), None), jnp.zeros(64), xs @ w)[0]

    return Case(plain, (weights(1024, 64), weights(64, 64), normal(400, 1024)), expert)


def filter_with_missing_observations():
    """The branch for an observed step computes a fixed gain -> compute it once."""

    def run(gain, prepare):
        def smooth(a, p, h, ys, is_seen):
            ready = prepare(p, h)

            def step(x, observation):
                y, is_seen = observation
                x = a @ x
                x = lax.cond(is_seen, lambda: x + gain(ready) @ (y - h @ x), lambda: x)
                return x, x

            return lax.scan(step, jnp.zeros(32), (ys, is_seen))[1]

        return smooth

    gain = lambda p, h: p @ h.T / (1 + jnp.sum((h @ p) * h, 1))
    args = weights(32, 32) / 2, jnp.eye(32), weights(16, 32) / 4, normal(2000, 16), normal(2000) > -0.5
    return Case(run(lambda pair: gain(*pair), lambda *pair: pair), args, run(lambda ready: ready, gain))


def insertion_sort():
    """The test of the inner loop reads the array that its swaps write, so each swap copies the array."""

    def run(insert):
        return lambda x: lax.fori_loop(1, len(x), insert, x)

    def by_swaps(i, x):
        swap = lambda c: (c[0].at[c[1]].set(c[0][c[1] - 1]).at[c[1] - 1].set(c[0][c[1]]), c[1] - 1)
        return lax.while_loop(lambda c: (c[1] > 0) & (c[0][c[1] - 1] > c[0][c[1]]), swap, (x, i))[0]

    def by_shifts(i, x):
        item = x[i]
        shift = lambda c: (c[0].at[c[1]].set(c[0][c[1] - 1]), c[1] - 1)
        x, place = lax.while_loop(lambda c: (c[1] > 0) & (c[0][c[1] - 1] > item), shift, (x, i))
        return x.at[place].set(item)

    return Case(run(by_swaps), (jnp.arange(4000) + normal(4000, scale=4),), run(by_shifts), rtol=0.0)


def gradient_of_observed_entries():
    """A loss on a few entries of tanh(u @ v.T) scatters into a whole matrix -> work on those entries alone."""

    def gradient(predict):
        return jax.grad(lambda factors, i, j, y: jnp.mean((predict(*factors, i, j) - y) ** 2))

    args = (normal(1500, 16) / 4, normal(1000, 16) / 4), integers(1500, 4000), integers(1000, 4000), normal(4000)
    plain = gradient(lambda u, v, i, j: jnp.tanh(u @ v.T)[i, j])
    return Case(plain, args, gradient(lambda u, v, i, j: jnp.tanh(jnp.sum(u[i] * v[j], 1))))


def one_microbatch():
    """Gradients accumulated over a single microbatch -> no loop, and only the rows that were read change."""

    def loss(rows):
        return jnp.mean(jnp.tanh(rows) ** 2)

    def plain(table, batches):
        add = lambda total, tokens: (total + jax.grad(lambda table: loss(table[tokens]))(table), None)
        return table - 0.1 * lax.scan(add, jnp.zeros_like(table), batches)[0]

    def expert(table, batches):
        return table.at[batches[0]].add(-0.1 * jax.grad(loss)(table[batches[0]]))

    return Case(plain, (normal(20_000, 64), integers(20_000, 1, 256)), expert)


def masked_product_inside_scan():
    """The inputs are projected before the loop. The band that mixes the state must not be made at each step."""

    def run(before, inside):
        def mix(w, xs):
            band = (jnp.tri(256) - jnp.tri(256, k=-50)) * 0.02
            step = lambda h, x: (jnp.tanh(band @ h + inside(x, w)), None)
            return lax.scan(step, jnp.zeros(256), before(xs, w))[0]

        return mix

    same = lambda x, _: x
    return Case(run(same, jnp.matmul), (weights(256, 256), normal(200, 256)), run(jnp.matmul, same))


def weights_chosen_per_example():
    """x @ where(p, a, b) under vmap gives each example a matrix -> both products, then where."""

    def plain(xs, a, b):
        return jax.vmap(lambda x: x @ jnp.where(x[0] > 0, a, b))(xs)

    args = normal(256, 192), weights(192, 192), weights(192, 192, seed=1)
    return Case(plain, args, lambda xs, a, b: jnp.where(xs[:, :1] > 0, xs @ a, xs @ b))


def gradient_of_routed_examples():
    """grad of a batched cond masks an outer product for each example -> mask its factors, and make one product."""

    def gradient(layer):
        return jax.grad(lambda w, xs: (layer(w, xs) ** 2).sum())

    routed = jax.vmap(lambda w, x: lax.cond(x[0] > 0, lambda: jnp.tanh(x @ w), lambda: x), (None, 0))
    expert = gradient(lambda w, xs: jnp.where(xs[:, :1] > 0, jnp.tanh(xs @ w), xs))
    return Case(gradient(routed), (weights(128, 128), normal(256, 128)), expert)


def gated_cell_on_joined_input():
    """Each step multiplies [x, h] by one matrix -> the part for x is one product before the loop."""

    def run(project, h, xs):
        def step(h, x):
            gate, new = jnp.split(project(x, h), 2)
            return jax.nn.sigmoid(gate) * h + jnp.tanh(new) / 2, None

        return lax.scan(step, h, xs)[0]

    plain = lambda w, h, xs: run(lambda x, h: jnp.concatenate([x, h]) @ w, h, xs)
    expert = lambda w, h, xs: run(lambda x, h: x + h @ w[512:], h, xs @ w[:512])
    return Case(plain, (weights(640, 256), normal(128), normal(200, 512)), expert)


def deep_convolutions_channels_first():
    """A long scan of NCHW convolutions runs on XLA's generic loops -> NHWC."""

    def run(layout, x, kernels):
        convolve = lambda x, k: lax.conv_general_dilated(x, k, (1, 1), "SAME", None, None, (layout, "HWIO", layout))
        return lax.scan(lambda x, k: (jnp.tanh(convolve(x, k) / 12), None), x, kernels)[0]

    expert = lambda x, kernels: run("NHWC", x.transpose(0, 2, 3, 1), kernels).transpose(0, 3, 1, 2)
    return Case(lambda *args: run("NCHW", *args), (normal(2, 16, 16, 16), normal(8, 3, 3, 16, 16)), expert)


def gradient_of_last_rows():
    """The loss reads four rows -> both passes compute only those."""
    gradient = lambda rows: jax.grad(lambda w, x: jnp.sin(rows(w, x)).sum())
    plain, expert = gradient(lambda w, x: jnp.tanh(x @ w)[-4:]), gradient(lambda w, x: jnp.tanh(x[-4:] @ w))
    return Case(plain, (weights(256, 256), normal(2048, 256)), expert)
