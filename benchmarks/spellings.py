"""More sums of products in a costly order, in the many ways that people and transformations spell them."""

import functools

import jax
import jax.numpy as jnp
from case import Case, integers, normal, weights
from jax import lax


def cp_tensor_times_vector():
    def plain(a, b, c, v):
        tensor = jnp.einsum("ir,jr,kr->ijk", a, b, c)
        return jnp.einsum("ijk,j->ik", tensor, v)

    args = normal(220, 12), normal(180, 12), normal(200, 12), normal(180)
    return Case(plain, args, lambda a, b, c, v: (a * (v @ b)) @ c.T)


def tensor_train_overlap():
    def plain(bra, ket):
        full = lambda cores: functools.reduce(lambda x, y: jnp.tensordot(x, y, 1), cores)
        return jnp.vdot(full(bra), full(ket))

    def expert(bra, ket):
        transfer = jnp.ones((1, 1))
        for x, y in zip(bra, ket, strict=True):
            transfer = jnp.einsum("ab,aic,bid->cd", transfer, x, y)
        return transfer[0, 0]

    shapes = [(1, 24, 10), *[(10, 24, 10)] * 3, (10, 24, 1)]
    bra = [normal(*shape, seed=i, scale=0.1) for i, shape in enumerate(shapes)]
    return Case(plain, (bra, [x + normal(*x.shape, seed=9, scale=0.03) for x in bra]), expert)


def mean_of_outer_products():
    args = normal(9000, 230), normal(9000, 170)
    return Case(lambda x, y: jax.vmap(jnp.outer)(x, y).mean(0), args, lambda x, y: x.T @ y / len(x))


def kernel_machine_by_vmap():
    def plain(queries, support, alpha):
        gram = jax.vmap(lambda q: jax.vmap(lambda s: jnp.dot(q, s))(support))(queries)
        return jnp.sum(alpha * gram, axis=1)

    args = normal(1800, 150), normal(2200, 150), normal(2200)
    return Case(plain, args, lambda queries, support, alpha: queries @ (alpha @ support))


def bilinear_scores_by_broadcast():
    def plain(heads, relation, tails):
        return (heads[:, :, None] * relation * tails[:, None, :]).sum((1, 2))

    args = normal(2600, 170), normal(170, 130), normal(2600, 130)
    return Case(plain, args, lambda heads, relation, tails: jnp.sum(heads @ relation * tails, 1))


def observed_ratings():
    args = normal(2400, 48), normal(3100, 48), integers(2400, 9000), integers(3100, 9000, seed=1)
    return Case(lambda u, v, i, j: (u @ v.T)[i, j], args, lambda u, v, i, j: jnp.sum(u[i] * v[j], 1))


def sampled_logits():
    def plain(h, table, bias, candidates):
        return jnp.take_along_axis(h @ table.T + bias, candidates, axis=1)

    def expert(h, table, bias, candidates):
        return jnp.sum(h[:, None] * jnp.take(table, candidates, 0), -1) + jnp.take(bias, candidates)

    return Case(plain, (normal(400, 160), normal(9000, 160), normal(9000), integers(9000, 400, 6)), expert)


def strided_corner_of_chain():
    args = weights(700, 600), weights(600, 650), weights(650, 900)
    return Case(lambda a, b, c: (a @ b @ c)[-20:, ::30], args, lambda a, b, c: a[-20:] @ b @ c[:, ::30])


def moving_window_of_product():
    def plain(a, b, start):
        return lax.dynamic_slice_in_dim(jnp.tanh(jnp.tensordot(a, b, (0, 1))), start, 48)

    def expert(a, b, start):
        return jnp.tanh(jnp.tensordot(lax.dynamic_slice_in_dim(a, start, 48, 1), b, (0, 1)))

    return Case(plain, (weights(300, 2600), normal(800, 300), jnp.int32(1234)), expert)


def neighbouring_frame_similarity():
    def plain(x):
        return jnp.diagonal(jnp.einsum("btd,bsd->bts", x, x), offset=1, axis1=1, axis2=2)

    return Case(plain, (normal(6, 900, 100),), lambda x: jnp.sum(x[:, :-1] * x[:, 1:], -1))


def kronecker_sum_laplacian():
    def plain(dxx, dyy, u):
        return (jnp.kron(dxx, jnp.eye(44)) + jnp.kron(jnp.eye(60), dyy)) @ u.ravel()

    args = normal(60, 60), normal(44, 44), normal(60, 44)
    return Case(plain, args, lambda dxx, dyy, u: (dxx @ u + u @ dyy.T).ravel())


def three_factor_kronecker_layer():
    def expert(x, a, b, c):
        return jnp.einsum("nijk,ip,jq,kr->npqr", x.reshape(-1, 14, 12, 10), a, b, c).reshape(len(x), -1)

    args = normal(96, 14 * 12 * 10), weights(14, 16), weights(12, 9), weights(10, 13)
    return Case(lambda x, a, b, c: x @ jnp.kron(a, jnp.kron(b, c)), args, expert)


def tiled_latent_code():
    def plain(points, code, w):
        return jnp.concatenate([points, jnp.tile(code, (len(points), 1))], axis=1) @ w

    args = normal(10_000, 24), normal(400), weights(424, 96)
    return Case(plain, args, lambda points, code, w: points @ w[:24] + code @ w[24:])


def upsample_then_project():
    upsample = lambda x: x.repeat(4, axis=1).repeat(4, axis=2)
    args = normal(4, 20, 20, 240), weights(240, 36)
    return Case(lambda x, w: jnp.einsum("nhwc,cd->nhwd", upsample(x), w), args, lambda x, w: upsample(x @ w))


def permutation_matrices():
    def plain(a, order):
        p = jnp.eye(len(a))[order]
        return p @ a @ p.T

    args = normal(720, 720), jnp.argsort(normal(720))
    return Case(plain, args, lambda a, order: a[order][:, order])


def bfgs_update():
    def plain(h, s, y):
        rho, eye = 1 / jnp.dot(y, s), jnp.eye(len(s))
        return (eye - rho * jnp.outer(s, y)) @ h @ (eye - rho * jnp.outer(y, s)) + rho * jnp.outer(s, s)

    def expert(h, s, y):
        scaled = s / jnp.dot(y, s)
        left = h - jnp.outer(scaled, y @ h)
        return left - jnp.outer(left @ y, scaled) + jnp.outer(scaled, s)

    return Case(plain, (weights(680, 680), normal(680), normal(680) + normal(680, seed=1)), expert)


def deflated_operator():
    def plain(a, u, s, vt, x):
        return (a - u @ jnp.diag(s) @ vt) @ x

    args = weights(1900, 1500), weights(1900, 100), normal(100), normal(100, 1500), normal(1500, 4)
    return Case(plain, args, lambda a, u, s, vt, x: a @ x - u @ (s[:, None] * (vt @ x)))


def adapter_for_each_request():
    plain = jax.vmap(lambda w, a, b, x: jnp.dot(w + jnp.dot(b, a), x), (None, 0, 0, 0))

    def expert(w, a, b, x):
        return x @ w.T + jnp.einsum("nor,nri,ni->no", b, a, x)

    return Case(plain, (normal(380, 440), normal(56, 4, 440), normal(56, 380, 4), normal(56, 440)), expert)


def pure_state_expectation():
    def plain(psi, unitary, observable):
        rho = unitary @ jnp.outer(psi, psi.conj()) @ unitary.conj().T
        return jnp.trace(rho @ observable)

    def expert(psi, unitary, observable):
        evolved = unitary @ psi
        return jnp.vdot(evolved, observable @ evolved)

    matrix = lambda seed: lax.complex(weights(320, 320, seed=seed), weights(320, 320, seed=seed + 1))
    return Case(plain, (matrix(0)[0], matrix(2), matrix(4)), expert)


def integer_walk_counts():
    args = ((integers(20, 460, 460) == 0).astype(jnp.int32),)
    return Case(lambda a: jnp.linalg.matrix_power(a, 4).sum(1), args, lambda a: a @ (a @ (a @ a.sum(1))))


def deep_linear_gradient():
    def gradient(predict):
        return jax.grad(lambda ws, x, y: jnp.mean((predict(x, *ws) - y) ** 2))

    args = [weights(350, 420), weights(420, 300), weights(300, 5)], normal(1400, 350), normal(1400, 5)
    plain = gradient(lambda x, w1, w2, w3: x @ w1 @ w2 @ w3)
    return Case(plain, args, gradient(lambda x, w1, w2, w3: x @ (w1 @ (w2 @ w3))))


def gradient_of_trace():
    plain = jax.grad(lambda w, a: jnp.trace(a @ w @ w.T))
    return Case(plain, (normal(1500, 30), normal(1500, 1500)), lambda w, a: a @ w + (w.T @ a).T)


def contractive_penalty_by_jacrev():
    def plain(w, xs):
        jacobians = jax.vmap(jax.jacrev(lambda x: jax.nn.sigmoid(x @ w)))(xs)
        return jnp.sum(jacobians**2, (1, 2))

    def expert(w, xs):
        h = jax.nn.sigmoid(xs @ w)
        return (h * (1 - h)) ** 2 @ jnp.sum(w**2, 0)

    return Case(plain, (weights(300, 90), normal(150, 300)), expert)


def divergence_by_jacfwd():
    def plain(w1, w2, zs):
        return jax.vmap(lambda z: jnp.trace(jax.jacfwd(lambda z: jnp.tanh(z @ w1) @ w2)(z)))(zs)

    def expert(w1, w2, zs):
        h = jnp.tanh(zs @ w1)
        return ((1 + h) * (1 - h)) @ jnp.sum(w1.T * w2, 1)

    return Case(plain, (weights(50, 200), weights(200, 50), normal(500, 50)), expert)


def curvature_along_direction():
    def loss(w, x):
        return jax.nn.logsumexp(x @ w)

    def expert(w, x, v):
        return v @ jax.jvp(lambda w: jax.grad(loss)(w, x), (w,), (v,))[1]

    args = normal(520, scale=0.05), normal(1300, 520), normal(520, seed=1)
    return Case(lambda w, x, v: v @ jax.hessian(loss)(w, x) @ v, args, expert)


def tangent_kernel():
    """The Gram matrix of per-example gradients."""

    def plain(params, xs):
        jacobians = jax.jacrev(lambda params: jnp.tanh(xs @ params[0]) @ params[1])(params)
        return sum(j.reshape(len(xs), -1) @ j.reshape(len(xs), -1).T for j in jacobians)

    def expert(params, xs):
        h = jnp.tanh(xs @ params[0])
        delta = (1 + h) * (1 - h) * params[1]
        return (xs @ xs.T) * (delta @ delta.T) + h @ h.T

    return Case(plain, ((weights(100, 160), normal(160, scale=0.1)), normal(130, 100)), expert)
