"""Whole programs, written the way the users of common JAX libraries write them.

The experts use only what a trace shows, and keep the algorithm and the random stream.
Training steps return their optimizer state, so that a wrong gradient cannot hide
behind a small learning rate.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from case import Case, integers, normal, weights
from jax import lax


def _layers(*sizes):
    shapes = enumerate(itertools.pairwise(sizes))
    return [(weights(m, n, seed=i), normal(n, seed=i, scale=0.1)) for i, (m, n) in shapes]


def _training_step(loss, optimizer):
    import optax

    def step(params, state, *batch):
        value, grads = jax.value_and_grad(loss)(params, *batch)
        updates, state = optimizer.update(grads, state, params)
        return value, optax.apply_updates(params, updates), state

    return step


def private_training_step():
    """A DP-SGD step on an MLP: per-example gradients, clipped, summed and noised by optax."""
    import optax

    batch, clip, noise = 128, 1.0, 1.1
    cross_entropy = optax.softmax_cross_entropy_with_integer_labels
    aggregate = optax.contrib.differentially_private_aggregate(clip, noise, 0)
    sgd = optax.sgd(0.1, momentum=0.9)
    optimizer = optax.chain(aggregate, sgd)

    def loss(params, x, label):
        for w, b in params[:-1]:
            x = jax.nn.relu(x @ w + b)
        w, b = params[-1]
        return cross_entropy(x @ w + b, label)

    def plain(params, state, x, labels):
        losses, grads = jax.vmap(jax.value_and_grad(loss), (None, 0, 0))(params, x, labels)
        updates, state = optimizer.update(grads, state, params)
        return losses.mean(), optax.apply_updates(params, updates), state

    def expert(params, state, x, labels):
        """Ghost clipping: an example's gradient is an outer product, so it is never built."""
        inputs = [x]
        for w, b in params[:-1]:
            inputs.append(jax.nn.relu(inputs[-1] @ w + b))
        w, b = params[-1]
        losses, delta = jax.vmap(jax.value_and_grad(cross_entropy))(inputs[-1] @ w + b, labels)
        deltas = [delta]
        for (w, _), h in zip(params[:0:-1], inputs[:0:-1], strict=False):
            deltas.insert(0, jnp.where(h > 0, deltas[0] @ w.T, 0))
        norms = jnp.sqrt(
            sum((jnp.sum(h**2, 1) + 1) * jnp.sum(d**2, 1) for h, d in zip(inputs, deltas, strict=False))
        )
        scale = 1 / jnp.maximum(norms / clip, 1)
        sums = [(h.T @ (scale[:, None] * d), scale @ d) for h, d in zip(inputs, deltas, strict=False)]
        # The aggregate of one zero gradient is the noise alone.
        zeros = jax.tree.map(lambda p: jnp.zeros((1, *p.shape)), params)
        noises, noise_state = aggregate.update(zeros, state[0])
        grads = jax.tree.map(lambda s, n: (s + n) / batch, sums, noises)
        updates, sgd_state = sgd.update(grads, state[1], params)
        return losses.mean(), optax.apply_updates(params, updates), (noise_state, sgd_state)

    params = _layers(784, 256, 256, 10)
    args = params, optimizer.init(params), normal(batch, 784), integers(10, batch)
    return Case(plain, args, expert, rtol=1e-4)  # tight, as the noise is larger than the gradient


def graph_convolution_step():
    """A training step of a two-layer graph convolutional network on a dense adjacency matrix."""
    import optax

    nodes, features, classes = 1536, 512, 7

    def masked_loss(logits, labels, train):
        return jnp.mean(optax.softmax_cross_entropy_with_integer_labels(logits, labels), where=train)

    def plain(params, adjacency, x, labels, train):
        (w1, b1), (w2, b2) = params
        a = adjacency + jnp.eye(nodes)
        d = jnp.diag(a.sum(1) ** -0.5)
        a = d @ a @ d
        h = jax.nn.relu(a @ x @ w1 + b1)
        return masked_loss(a @ h @ w2 + b2, labels, train)

    def expert(params, adjacency, x, labels, train):
        (w1, b1), (w2, b2) = params
        d = (adjacency.sum(1, keepdims=True) + 1) ** -0.5

        def propagate(h):
            return d * (adjacency @ (d * h) + d * h)

        h = jax.nn.relu(propagate(x @ w1) + b1)
        return masked_loss(propagate(h @ w2) + b2, labels, train)

    optimizer, params = optax.sgd(0.1, momentum=0.9), _layers(features, 32, classes)
    edges = jnp.triu(integers(200, nodes, nodes) == 0, 1)
    graph = (edges | edges.T).astype(jnp.float32), normal(nodes, features)
    args = params, optimizer.init(params), *graph, integers(classes, nodes), integers(4, nodes, seed=1) == 0
    return Case(_training_step(plain, optimizer), args, _training_step(expert, optimizer))


def molecular_dynamics():
    """Velocity Verlet for a periodic Lennard-Jones fluid, with forces from `jax.grad`."""
    side, spacing, dt, steps = 8, 1.1, 0.004, 20
    box = side * spacing

    def nearest_image(d):
        return d - box * jnp.round(d / box)

    def lennard_jones(r2):
        itself = jnp.eye(len(r2), dtype=bool)
        inverse6 = 1 / jnp.where(itself, 1, r2) ** 3
        return 0.5 * jnp.sum(jnp.where(itself, 0, 4 * (inverse6**2 - inverse6)))

    @jax.value_and_grad
    def plain(x):
        return lennard_jones(jnp.sum(nearest_image(x[:, None] - x[None]) ** 2, -1))

    def expert(x):
        """One array for each coordinate. Each is antisymmetric by construction, so row sums suffice."""
        offsets = [nearest_image(c[:, None] - c[None]) for c in x.T]
        energy, slopes = jax.value_and_grad(lennard_jones)(sum(d**2 for d in offsets))
        return energy, jnp.stack([4 * jnp.sum(slopes * d, 1) for d in offsets], 1)

    def simulation(energy_and_gradient):
        def step(state, _):
            x, v, force = state
            v = v + 0.5 * dt * force
            x = x + dt * v
            potential, gradient = energy_and_gradient(x)
            v = v - 0.5 * dt * gradient
            return (x, v, -gradient), potential + 0.5 * jnp.sum(v**2)

        def run(x, v):
            (x, v, _), energies = lax.scan(step, (x, v, -energy_and_gradient(x)[1]), length=steps)
            return x, v, energies

        return run

    lattice = spacing * jnp.indices((side,) * 3).reshape(3, -1).T
    args = lattice + normal(side**3, 3, scale=0.03), normal(side**3, 3, seed=1)
    return Case(simulation(plain), args, simulation(expert))


def _padded(x):
    return jnp.pad(x, ((0, 0), (3, 3), (3, 3), (0, 0)))


@jax.custom_vjp
def _depthwise(x, w):
    """A depthwise 7x7 convolution of NHWC images, as a sum of shifted views."""
    padded, (_, height, width, _) = _padded(x), x.shape
    return sum(padded[:, i : i + height, j : j + width] * w[i, j, 0] for i in range(7) for j in range(7))


def _depthwise_backward(saved, g):
    x, w = saved
    padded = _padded(x)

    def tap(k):
        products = (lax.dynamic_slice(padded, (0, k // 7, k % 7, 0), x.shape) * g).reshape(-1, x.shape[-1])
        return jnp.ones(len(products)) @ products

    return _depthwise(g, w[::-1, ::-1]), lax.map(tap, jnp.arange(49)).reshape(w.shape)


_depthwise.defvjp(lambda x, w: (_depthwise(x, w), (x, w)), _depthwise_backward)


def convnext_block_step():
    """A training step of a flax nnx classifier made of ConvNeXt blocks (depthwise 7x7)."""
    import optax
    from flax import nnx

    width, classes = 64, 10

    class Block(nnx.Module):
        def __init__(self, rngs, **conv):
            self.depthwise = nnx.Conv(width, width, (7, 7), feature_group_count=width, rngs=rngs, **conv)
            self.norm = nnx.LayerNorm(width, rngs=rngs)
            self.up = nnx.Linear(width, 4 * width, rngs=rngs)
            self.down = nnx.Linear(4 * width, width, rngs=rngs)
            self.scale = nnx.Param(jnp.full(width, 0.1, jnp.float32))

        def __call__(self, x):
            return x + self.scale[...] * self.down(nnx.gelu(self.up(self.norm(self.depthwise(x)))))

    class ConvNeXt(nnx.Module):
        def __init__(self, rngs, **conv):
            self.stem = nnx.Conv(3, width, (4, 4), strides=4, rngs=rngs)
            self.blocks = nnx.Sequential(Block(rngs, **conv), Block(rngs, **conv))
            self.norm = nnx.LayerNorm(width, rngs=rngs)
            self.head = nnx.Linear(width, classes, rngs=rngs)

        def __call__(self, images):
            return self.head(self.norm(self.blocks(self.stem(images)).mean((1, 2))))

    optimizer = optax.sgd(0.05, momentum=0.9)

    def step(graph):
        def loss(params, images, labels):
            logits = nnx.merge(graph, params)(images)
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

        return _training_step(loss, optimizer)

    graph, params = nnx.split(ConvNeXt(nnx.Rngs(0)))
    by_shifts = ConvNeXt(nnx.Rngs(0), conv_general_dilated=lambda x, w, *_, **__: _depthwise(x, w))
    args = params, optimizer.init(params), normal(8, 64, 64, 3), integers(classes, 8)
    return Case(step(graph), args, step(nnx.graphdef(by_shifts)))


def gaussian_process_gradient():
    """The potential energy of a numpyro Gaussian process and its gradient, as NUTS asks for them."""
    import numpyro
    import numpyro.distributions as dist
    from jax.scipy.linalg import cho_solve, solve_triangular
    from numpyro.infer.util import potential_energy

    n, dimensions = 768, 3

    def priors():
        variance = numpyro.sample("variance", dist.LogNormal(0.0, 1.0))
        lengths = numpyro.sample("lengths", dist.LogNormal(0.0, 1.0).expand([dimensions]).to_event(1))
        return variance, lengths, numpyro.sample("noise", dist.HalfNormal(1.0))

    def plain(x, y):
        variance, lengths, noise = priors()
        distances = jnp.sum(((x[:, None] - x[None]) / lengths) ** 2, -1)
        kernel = variance * jnp.exp(-0.5 * distances) + (noise**2 + 1e-6) * jnp.eye(n)
        numpyro.sample("y", dist.MultivariateNormal(jnp.zeros(n), kernel), obs=y)

    def log_density_forward(kernel, y):
        root = jnp.linalg.cholesky(kernel)
        alpha = cho_solve((root, True), y)
        return -0.5 * (y @ alpha + n * np.log(2 * np.pi)) - jnp.log(jnp.diag(root)).sum(), (root, alpha)

    def log_density_backward(saved, g):
        """The derivative of the Cholesky factor, collapsed. `cholesky` symmetrizes its input."""
        root, alpha = saved
        inverse = solve_triangular(root, jnp.eye(n), lower=True)
        return 0.5 * g * (jnp.outer(alpha, alpha) - inverse.T @ inverse), -g * alpha

    log_density = jax.custom_vjp(lambda kernel, y: log_density_forward(kernel, y)[0])
    log_density.defvjp(log_density_forward, log_density_backward)

    def expert(x, y):
        variance, lengths, noise = priors()
        distances = sum((c[:, None] - c[None]) ** 2 * s for c, s in zip(x.T, lengths**-2, strict=False))
        kernel = variance * jnp.exp(-0.5 * distances) + (noise**2 + 1e-6) * jnp.eye(n)
        numpyro.factor("y", log_density(kernel, y))

    def gradient(model):
        return jax.value_and_grad(lambda params, x, y: potential_energy(model, (x, y), {}, params))

    x = normal(n, dimensions)
    params = {"variance": jnp.float32(-1.0), "lengths": jnp.zeros(dimensions), "noise": jnp.float32(-0.7)}
    args = params, x, jnp.sin(2 * x).sum(1) + normal(n, scale=0.3)
    return Case(gradient(plain), args, gradient(expert))


def transformer_step():
    """An AdamW training step of a small causal flax nnx transformer. Nothing to gain."""
    import optax
    from flax import nnx

    vocabulary, length, width = 512, 64, 128

    class Block(nnx.Module):
        def __init__(self, rngs):
            self.norm1 = nnx.LayerNorm(width, rngs=rngs)
            self.attention = nnx.MultiHeadAttention(4, width, use_bias=False, decode=False, rngs=rngs)
            self.norm2 = nnx.LayerNorm(width, rngs=rngs)
            self.up = nnx.Linear(width, 4 * width, rngs=rngs)
            self.down = nnx.Linear(4 * width, width, rngs=rngs)

        def __call__(self, x):
            x = x + self.attention(self.norm1(x), mask=nnx.make_causal_mask(x[..., 0]))
            return x + self.down(nnx.gelu(self.up(self.norm2(x))))

    class Transformer(nnx.Module):
        def __init__(self, rngs):
            self.tokens = nnx.Embed(vocabulary, width, rngs=rngs)
            self.positions = nnx.Embed(length, width, rngs=rngs)
            self.blocks = nnx.Sequential(Block(rngs), Block(rngs))
            self.norm = nnx.LayerNorm(width, rngs=rngs)
            self.head = nnx.Linear(width, vocabulary, rngs=rngs)

        def __call__(self, tokens):
            x = self.tokens(tokens) + self.positions(jnp.arange(length))
            return self.head(self.norm(self.blocks(x)))

    graph, params = nnx.split(Transformer(nnx.Rngs(0)))

    def loss(params, text):
        logits = nnx.merge(graph, params)(text[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, text[:, 1:]).mean()

    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3, weight_decay=0.01))
    # Not Adam's first step, which turns the rounding of a tiny gradient into a full update.
    earlier = jax.tree.map(lambda p: jnp.full_like(p, 1e-3), params)
    _, state = optimizer.update(earlier, optimizer.init(params), params)
    return Case(_training_step(loss, optimizer), (params, state, integers(vocabulary, 16, length + 1)))


def neural_ode_gradient():
    """The loss gradient of an equinox neural ODE through an adaptive diffrax solve. Nothing to gain."""
    import diffrax
    import equinox as eqx

    field = eqx.nn.MLP(2, 2, 64, 2, activation=jax.nn.softplus, key=jax.random.key(0))
    params, static = eqx.partition(field, eqx.is_array)

    def loss(params, times, paths):
        field = eqx.combine(params, static)

        def solve(start):
            return diffrax.diffeqsolve(
                diffrax.ODETerm(lambda t, y, _: field(y)),
                diffrax.Tsit5(),
                times[0],
                times[-1],
                times[1] - times[0],
                start,
                saveat=diffrax.SaveAt(ts=times),
                stepsize_controller=diffrax.PIDController(rtol=1e-4, atol=1e-6),
            ).ys

        return jnp.mean((jax.vmap(solve)(paths[:, 0]) - paths) ** 2)

    times = jnp.linspace(0, 10, 40)
    angles = times + normal(64, 1, scale=2.0)
    spirals = jnp.exp(-0.1 * times)[:, None] * jnp.stack([jnp.cos(angles), jnp.sin(angles)], -1)
    return Case(jax.value_and_grad(loss), (params, times, spirals))
