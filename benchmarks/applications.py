"""Whole programs from eight fields, as tutorials write them.

The experts use only what a trace shows, and keep the algorithm and the random stream.
"""

import itertools

import jax
import jax.numpy as jnp
from case import Case, integers, normal, positive_definite, weights
from jax import lax
from jax.numpy.linalg import inv, slogdet, solve


def _distributions(*shape, seed=0):
    return jax.nn.softmax(normal(*shape, seed=seed))


def mixture_of_experts_gradient():
    """A Switch layer: each token goes to one feed-forward network, which takes a limited number."""
    tokens, width, hidden, networks, capacity = 1024, 128, 128, 8, 160

    def route(router, x):
        gates = jax.nn.softmax(x @ router)
        choice = gates.argmax(1)
        mask = jax.nn.one_hot(choice, networks)
        position = jnp.sum((jnp.cumsum(mask, 0) - 1) * mask, 1).astype(jnp.int32)
        return jnp.sum(gates * mask, 1), choice, position

    def feed_forward(inputs, w1, w2):
        return jnp.einsum("ech,ehd->ecd", jax.nn.relu(jnp.einsum("ecd,edh->ech", inputs, w1)), w2)

    def plain(x, router, w1, w2):
        gate, choice, position = route(router, x)
        dispatch = jax.nn.one_hot(choice, networks)[:, :, None] * jax.nn.one_hot(position, capacity)[:, None]
        outputs = feed_forward(jnp.einsum("tec,td->ecd", dispatch, x), w1, w2)
        return jnp.einsum("tec,ecd->td", gate[:, None, None] * dispatch, outputs)

    def expert(x, router, w1, w2):
        """A scatter and a gather in place of the products with one-hot tensors."""
        gate, choice, position = route(router, x)
        inputs = jnp.zeros((networks, capacity, width)).at[choice, position].add(x, mode="drop")
        return gate[:, None] * feed_forward(inputs, w1, w2).at[choice, position].get(
            mode="fill", fill_value=0
        )

    def gradient(layer):
        return jax.value_and_grad(lambda params, x, y: jnp.mean((x + layer(x, *params) - y) ** 2))

    params = (
        weights(width, networks),
        weights(networks, width, hidden),
        weights(networks, hidden, width, seed=1),
    )
    return Case(
        gradient(plain), (params, normal(tokens, width), normal(tokens, width, seed=1)), gradient(expert)
    )


def physics_informed_gradient():
    """The loss of a network that solves Poisson's equation in three dimensions, and its gradient."""

    def network(params, x):
        for w, b in params[:-1]:
            x = jnp.tanh(x @ w + b)
        w, b = params[-1]
        return (x @ w + b)[..., 0]

    def plain(params, xs):
        return jax.vmap(lambda x: jnp.trace(jax.hessian(network, 1)(params, x)))(xs)

    def expert(params, xs):
        """The trace is taken inside: each layer passes on its value, its slopes and their Laplacian."""
        w, b = params[0]
        z, slopes, laplacian = xs @ w + b, w[:, None], 0
        for w, b in params[1:]:
            h = jnp.tanh(z)
            first = (1 + h) * (1 - h)
            laplacian = (first * (laplacian - 2 * h * sum(s**2 for s in slopes))) @ w
            z, slopes = h @ w + b, [(first * s) @ w for s in slopes]
        return laplacian[:, 0]

    def gradient(laplacian):
        def loss(params, interior, boundary):
            source = jnp.prod(jnp.sin(jnp.pi * interior), 1)
            residual = laplacian(params, interior) + source
            return jnp.mean(residual**2) + jnp.mean(network(params, boundary) ** 2)

        return jax.value_and_grad(loss)

    shapes = enumerate(itertools.pairwise((3, 64, 64, 64, 1)))
    params = [(weights(m, n, seed=i), normal(n, seed=i, scale=0.1)) for i, (m, n) in shapes]
    boundary = normal(256, 3) / jnp.abs(normal(256, 3)).max(1, keepdims=True)
    return Case(gradient(plain), (params, jnp.tanh(normal(1500, 3)), boundary), gradient(expert))


def gaussian_mixture_em():
    """Expectation-maximization for a mixture of Gaussians with full covariances."""
    points, dimensions, components, steps = 2000, 20, 6, 4
    constant, jitter = dimensions * jnp.log(2 * jnp.pi), 1e-3 * jnp.eye(dimensions)

    def log_density(x, mean, sigma):
        return -0.5 * ((x - mean) @ inv(sigma) @ (x - mean) + slogdet(sigma)[1] + constant)

    def plain(x, mixing, means, sigmas):
        each = jax.vmap(jax.vmap(log_density, (None, 0, 0)), (0, None, None))
        joint = jnp.log(mixing) + each(x, means, sigmas)
        r = jax.nn.softmax(joint, 1)
        counts = r.sum(0)
        means = (r[:, :, None] * x[:, None]).sum(0) / counts[:, None]
        d = x[:, None] - means
        sigmas = (r[:, :, None, None] * d[..., :, None] * d[..., None, :]).sum(0) / counts[:, None, None]
        return (counts / points, means, sigmas + jitter), jax.nn.logsumexp(joint, 1).mean()

    def expert(x, mixing, means, sigmas):
        """The points lie along the last axis, and the weighted sums over them are matrix products."""
        d = x.T - means[:, :, None]
        distances = jnp.sum(inv(sigmas) @ d * d, 1)
        joint = jnp.log(mixing)[:, None] - 0.5 * (distances + slogdet(sigmas)[1][:, None] + constant)
        r = jax.nn.softmax(joint, 0)
        counts = r.sum(1)
        means = r @ x / counts[:, None]
        d = x.T - means[:, :, None]
        sigmas = jnp.einsum("kin,kjn->kij", r[:, None] * d, d) / counts[:, None, None]
        return (counts / points, means, sigmas + jitter), jax.nn.logsumexp(joint, 0).mean()

    def fit(step):
        return lambda x, start: lax.scan(lambda params, _: step(x, *params), start, length=steps)

    centres = normal(components, dimensions)
    x = centres[integers(components, points)] + normal(points, dimensions)
    sigmas = jnp.stack([positive_definite(dimensions, seed=k) for k in range(components)])
    start = _distributions(components), centres + normal(components, dimensions, seed=1, scale=0.5), sigmas
    return Case(fit(plain), (x, start), fit(expert))


def sinkhorn_transport():
    """Entropic optimal transport between two clouds of colours: its cost, and where each point goes."""
    epsilon, steps = 0.1, 20

    def plain(x, y, a, b):
        cost = jnp.sum((x[:, None] - y[None]) ** 2, -1)
        k = jnp.exp(-cost / epsilon)

        def step(_, scalings):
            u = a / (k @ scalings[1])
            return u, b / (k.T @ u)

        u, v = lax.fori_loop(0, steps, step, (jnp.ones_like(a), jnp.ones_like(b)))
        plan = jnp.diag(u) @ k @ jnp.diag(v)
        return jnp.trace(plan.T @ cost), jnp.diag(1 / a) @ plan @ y

    def expert(x, y, a, b):
        """The plan is never built, and the distances are summed one coordinate at a time."""
        cost = sum((p[:, None] - q) ** 2 for p, q in zip(x.T, y.T, strict=True))
        k = jnp.exp(-cost / epsilon)

        def step(_, scalings):
            u = a / (k @ scalings[1])
            return u, b / (u @ k)

        u, v = lax.fori_loop(0, steps, step, (jnp.ones_like(a), jnp.ones_like(b)))
        return u @ ((k * cost) @ v), (u / a)[:, None] * (k @ (v[:, None] * y))

    clouds = jax.nn.sigmoid(normal(700, 3)), jax.nn.sigmoid(normal(560, 3) + 0.5)
    return Case(plain, (*clouds, _distributions(700), _distributions(560)), expert)


def ensemble_kalman_filter():
    """A stochastic ensemble Kalman filter on the Lorenz 96 model, with every fourth variable observed."""
    size, members, stride, steps, dt, noise = 600, 32, 4, 8, 0.01, 0.5
    observed = size // stride

    def plain(ensemble, perturbed):
        h, r = jnp.eye(size)[::stride], noise**2 * jnp.eye(observed)
        anomalies = ensemble - ensemble.mean(1, keepdims=True)
        p = anomalies @ anomalies.T / (members - 1)
        gain = p @ h.T @ inv(h @ p @ h.T + r)
        return ensemble + gain @ (perturbed - h @ ensemble)

    def expert(ensemble, perturbed):
        """Neither the covariance nor the gain is built, and observing is a slice."""
        anomalies = ensemble - ensemble.mean(1, keepdims=True)
        seen = anomalies[::stride]
        s = seen @ seen.T / (members - 1) + noise**2 * jnp.eye(observed)
        return ensemble + anomalies @ (seen.T @ solve(s, perturbed - ensemble[::stride]) / (members - 1))

    def run(analysis):
        def step(state, y):
            x, key = state
            key, subkey = jax.random.split(key)
            x = x + dt * ((jnp.roll(x, -1, 0) - jnp.roll(x, 2, 0)) * jnp.roll(x, 1, 0) - x + 8)
            x = analysis(x, y[:, None] + noise * jax.random.normal(subkey, (observed, members)))
            return (x, key), x.mean(1)

        return lambda ensemble, key, ys: lax.scan(step, (ensemble, key), ys)

    return Case(run(plain), (normal(size, members), jax.random.key(0), normal(steps, observed)), run(expert))


def alternating_least_squares():
    """One sweep of collaborative filtering on implicit feedback: all users, then all items."""
    users, items, rank, alpha = 130, 190, 16, 10.0
    ridge = jnp.eye(rank)

    def plain(y, counts):
        def one(row):
            c, p = jnp.diag(1 + alpha * row), (row > 0).astype(y.dtype)
            return inv(y.T @ c @ y + ridge) @ y.T @ c @ p

        return jax.vmap(one)(counts)

    def expert(y, counts):
        """All the Gram matrices come from one product, and each is solved against one vector."""
        c = 1 + alpha * counts
        grams = jnp.tensordot(c, y[:, :, None] * y[:, None], 1) + ridge
        return solve(grams, ((c * (counts > 0)) @ y)[..., None])[..., 0]

    def sweep(update):
        def run(y, counts):
            x = update(y, counts)
            return x, update(x, counts.T)

        return run

    counts = jnp.maximum(integers(40, users, items) - 35, 0).astype(jnp.float32)
    return Case(sweep(plain), (normal(items, rank, scale=0.3), counts), sweep(expert))


def quantum_circuit_gradient():
    """The energy of a variational circuit of rotations and controlled Z gates, and its gradient."""
    qubits, layers = 9, 3

    def plain(gate, wire, state):
        before, after = jnp.eye(2**wire), jnp.eye(2**qubits // 2**wire // len(gate))
        return jnp.kron(jnp.kron(before, gate), after) @ state

    def expert(gate, wire, state):
        """A gate acts on its own axis of the state."""
        return jnp.einsum("ij,ajb->aib", gate, state.reshape(2**wire, len(gate), -1)).ravel()

    def gradient(apply):
        def layer(state, angles):
            for wire, (c, s) in enumerate(zip(jnp.cos(angles / 2), jnp.sin(angles / 2), strict=True)):
                state = apply(jnp.array([[c, -s], [s, c]]), wire, state)
            for wire in range(qubits - 1):
                state = apply(jnp.diag(jnp.array([1.0, 1, 1, -1])), wire, state)
            return state, None

        def energy(angles, hamiltonian):
            state, _ = lax.scan(layer, jnp.zeros(2**qubits).at[0].set(1), angles)
            return state @ hamiltonian @ state

        return jax.value_and_grad(energy)

    return Case(gradient(plain), (normal(layers, qubits), positive_definite(2**qubits)), gradient(expert))


def baum_welch_step():
    """One re-estimation of a hidden Markov model, by the scaled forward and backward passes."""
    states, symbols, length = 96, 50, 400

    def passes(push, pull, start, likelihoods):
        def forward(alpha, likelihood):
            alpha = push(alpha, likelihood)
            return alpha / alpha.sum(), (alpha / alpha.sum(), alpha.sum())

        def backward(beta, inputs):
            likelihood, scale = inputs
            return pull(beta, likelihood) / scale, beta

        _, (alphas, scales) = lax.scan(forward, start, likelihoods)
        _, betas = lax.scan(backward, jnp.ones(states), (likelihoods, scales), reverse=True)
        return alphas, betas, scales

    def normalized(counts):
        return counts / counts.sum(1, keepdims=True)

    def plain(start, a, b, observations):
        likelihoods = b.T[observations]
        push, pull = lambda alpha, o: alpha @ a @ jnp.diag(o), lambda beta, o: a @ jnp.diag(o) @ beta
        alphas, betas, scales = passes(push, pull, start, likelihoods)
        xi = alphas[:-1, :, None] * a * (likelihoods * betas)[1:, None, :] / scales[1:, None, None]
        emissions = (alphas * betas).T @ jax.nn.one_hot(observations, symbols)
        return normalized(xi.sum(0)), normalized(emissions), jnp.log(scales).sum()

    def expert(start, a, b, observations):
        """The diagonal matrices scale vectors, and the transition counts are one product over time."""
        likelihoods = b.T[observations]
        push, pull = lambda alpha, o: alpha @ a * o, lambda beta, o: a @ (o * beta)
        alphas, betas, scales = passes(push, pull, start, likelihoods)
        transitions = a * (alphas[:-1].T @ (likelihoods * betas / scales[:, None])[1:])
        emissions = jax.ops.segment_sum(alphas * betas, observations, symbols).T
        return normalized(transitions), normalized(emissions), jnp.log(scales).sum()

    model = _distributions(states), _distributions(states, states), _distributions(states, symbols)
    return Case(plain, (*model, integers(symbols, length)), expert)
