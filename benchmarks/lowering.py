"""Operations that have a cheaper equivalent, or that XLA lowers badly at these shapes."""

import jax
import jax.numpy as jnp
import numpy as np
from case import Case, integers, normal, positive_definite
from jax import lax

_NHWC = ("NHWC", "HWIO", "NHWC")


def inverse_times_vector():
    return Case(lambda a, b: jnp.linalg.inv(a) @ b, (positive_definite(768), normal(768)), jnp.linalg.solve)


def gaussian_log_density():
    def plain(cov, y):
        return -0.5 * (y @ jnp.linalg.inv(cov) @ y + jnp.linalg.slogdet(cov)[1])

    def expert(cov, y):
        lu, pivots = jax.scipy.linalg.lu_factor(cov)
        return -0.5 * (y @ jax.scipy.linalg.lu_solve((lu, pivots), y) + jnp.log(jnp.abs(jnp.diag(lu))).sum())

    return Case(plain, (positive_definite(768), normal(768)), expert)


def nearest_by_argsort():
    return Case(lambda d: jnp.argsort(d)[:, :10], (normal(64, 4096),), lambda d: lax.top_k(-d, 10)[1])


def largest_by_sort():
    return Case(lambda x: jnp.sort(x)[:, -1], (normal(64, 4096),), lambda x: x.max(1))


def pair_energy_in_3d():
    def plain(x):
        return jnp.sum(1 / jnp.sqrt(jnp.sum((x[:, None] - x[None]) ** 2, -1) + 0.1), 1)

    def expert(x):
        return jnp.sum(1 / jnp.sqrt(sum((c[:, None] - c[None]) ** 2 for c in x.T) + 0.1), 1)

    return Case(plain, (normal(1536, 3),), expert)


def pairwise_distances_fast():
    def plain(x, y):
        return jnp.sum((x[:, None] - y[None]) ** 2, -1)

    def expert(x, y):
        return jnp.maximum(jnp.sum(x**2, 1)[:, None] + jnp.sum(y**2, 1) - 2 * x @ y.T, 0)

    return Case(plain, (normal(1024, 64), normal(768, 64)), expert, options={"numerics": "fast"})


def many_3x3_products():
    def expert(a, b):
        return sum(a[:, :, k, None] * b[:, None, k, :] for k in range(3))

    return Case(jax.vmap(jnp.matmul), (normal(100_000, 3, 3), normal(100_000, 3, 3, seed=1)), expert)


def many_4x4_solves():
    def expert(a, b):
        """Gaussian elimination with partial pivoting, one array for each matrix entry."""
        rows = [[*(a[:, i, j] for j in range(4)), b[:, i]] for i in range(4)]
        for k in range(4):
            for i in range(k + 1, 4):
                swap = jnp.abs(rows[i][k]) > jnp.abs(rows[k][k])
                pairs = list(zip(rows[k], rows[i], strict=False))
                rows[k] = [jnp.where(swap, q, p) for p, q in pairs]
                rows[i] = [jnp.where(swap, p, q) for p, q in pairs]
            for i in range(k + 1, 4):
                factor = rows[i][k] / rows[k][k]
                rows[i] = [q - factor * p for p, q in zip(rows[k], rows[i], strict=False)]
        x = {}
        for i in reversed(range(4)):
            x[i] = (rows[i][4] - sum(rows[i][j] * x[j] for j in range(i + 1, 4))) / rows[i][i]
        return jnp.stack([x[i] for i in range(4)], 1)

    args = normal(20_000, 4, 4, scale=0.3) + 3 * jnp.eye(4)[::-1], normal(20_000, 4)
    return Case(jax.vmap(jnp.linalg.solve), args, expert)


def _depthwise(x, w):
    return lax.conv_general_dilated(
        x, w, (1, 1), "SAME", dimension_numbers=_NHWC, feature_group_count=x.shape[-1]
    )


def _depthwise_by_shifts(x, w):
    size, padded = x.shape[1], jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))
    return sum(padded[:, i : i + size, j : j + size] * w[i, j, 0] for i in range(3) for j in range(3))


def depthwise_convolution():
    return Case(_depthwise, (normal(4, 32, 32, 64), normal(3, 3, 1, 64)), _depthwise_by_shifts)


def depthwise_convolution_gradient():
    def gradient(conv):
        return jax.grad(lambda x, w: jnp.sum(jnp.tanh(conv(x, w))), (0, 1))

    return Case(
        gradient(_depthwise), (normal(4, 32, 32, 64), normal(3, 3, 1, 64)), gradient(_depthwise_by_shifts)
    )


def laplacian_by_convolve2d():
    def plain(u):
        stencil = jnp.array([[0.0, 1, 0], [1, -4, 1], [0, 1, 0]])
        return jax.scipy.signal.convolve2d(u, stencil, mode="valid")

    def expert(u):
        return u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[1:-1, 1:-1]

    return Case(plain, (normal(768, 768),), expert)


def max_pool_gradient():
    def plain(x):
        def pool(x):
            return lax.reduce_window(x, -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")

        return jax.grad(lambda x: jnp.sum(pool(x) ** 2))(x)

    def expert(x):
        """The first largest entry of each window takes the whole gradient."""
        windows = x.reshape(16, 32, 2, 32, 2, 32)
        corners = [windows[:, :, i, :, j] for i in range(2) for j in range(2)]
        top = jnp.maximum(jnp.maximum(*corners[:2]), jnp.maximum(*corners[2:]))
        first = jnp.select([c == top for c in corners[:3]], [0, 1, 2], 3)
        hit = first[:, :, None, :, None] == jnp.arange(4).reshape(2, 1, 2, 1)
        return jnp.where(hit, 2 * top[:, :, None, :, None], 0).reshape(x.shape)

    return Case(plain, (jnp.round(normal(16, 64, 64, 32)),), expert)


def running_sum_by_triangle():
    def plain(x):
        return jnp.tril(jnp.ones((2048, 2048))) @ x

    return Case(plain, (normal(2048, 64),), lambda x: jnp.cumsum(x, 0))


def _key(x):
    """float32 -> int32 with the same order (no NaN); its own inverse on the bits."""
    b = lax.bitcast_convert_type(x, jnp.int32)
    return b ^ ((b >> 31) & 0x7FFFFFFF)


def _unkey(k):
    return lax.bitcast_convert_type(k ^ ((k >> 31) & 0x7FFFFFFF), jnp.float32)


def sort_float_as_int():
    """float sort pays for a NaN-aware comparator -> sort order-preserving int keys."""
    return Case(
        plain=jnp.sort,
        expert=lambda x: _unkey(lax.sort(_key(x), is_stable=False)),
        args=(normal(300_000),),
        rtol=0.0,
    )


def median_of_nine():
    """median over a short axis -> min/max exchange network."""

    def expert(x):
        v = list(x)
        for r in range(9):
            for j in range(r % 2, 8, 2):
                v[j], v[j + 1] = jnp.minimum(v[j], v[j + 1]), jnp.maximum(v[j], v[j + 1])
        return v[4]

    return Case(plain=lambda x: jnp.median(x, 0), expert=expert, args=(normal(9, 256, 256),), rtol=0.0)


def cumsum_leading_axis():
    """cumsum down the rows of a wide matrix -> sequential scan."""

    def expert(x):
        return lax.scan(lambda run, row: (run + row,) * 2, jnp.zeros_like(x[0]), x)[1]

    return Case(plain=lambda x: jnp.cumsum(x, 0), expert=expert, args=(normal(4096, 512),), rtol=1e-4)


def sum_leading_axis():
    """sum over axis 0 -> ones-vector times matrix."""

    def expert(x):
        return (jnp.ones(x.shape[0], x.dtype) @ x.reshape(x.shape[0], -1)).reshape(x.shape[1:])

    return Case(plain=lambda x: x.sum(0), expert=expert, args=(normal(200, 200, 200),), rtol=1e-5)


def int8_matmul():
    """integer matmul misses the fast GEMM -> float32 GEMM, exact while K*128*128 <= 2**24."""

    def plain(a, b):
        return a.astype(jnp.int32) @ b.astype(jnp.int32)

    def expert(a, b):
        return jnp.matmul(a.astype(jnp.float32), b.astype(jnp.float32), precision="highest").astype(jnp.int32)

    return Case(
        plain=plain,
        expert=expert,
        args=(
            (-128 + integers(128 - (-128), 512, 512)).astype(np.int8),
            (-128 + integers(128 - (-128), 512, 512, seed=1)).astype(np.int8),
        ),
        rtol=0.0,
    )


def wide_max_filter():
    """a big stride-1 max window -> one pass per axis."""

    def win(x, w):
        return lax.reduce_window(x, -jnp.inf, lax.max, w, (1, 1), "SAME")

    return Case(
        plain=lambda x: win(x, (15, 15)),
        expert=lambda x: win(win(x, (15, 1)), (1, 15)),
        args=(normal(384, 384),),
        rtol=0.0,
    )


def vmap_segment_sum():
    """vmapped segment_sum scatters strided columns -> put the batch axis last."""

    def plain(v, seg):
        return jax.vmap(lambda r: jax.ops.segment_sum(r, seg, 2048))(v)

    return Case(
        plain=plain,
        expert=lambda v, seg: jax.ops.segment_sum(v.T, seg, 2048).T,
        args=(normal(256, 8192), integers(2048, 8192, seed=1)),
        rtol=1e-5,
    )


def fill_triangle():
    """scatter at constant indices -> gather with the inverse table."""
    d = 48
    r, c = np.tril_indices(d)
    src = np.zeros((d, d), np.int32)
    src[r, c] = np.arange(r.size)
    return Case(
        plain=lambda v: jnp.zeros((len(v), d, d), v.dtype).at[:, r, c].set(v),
        expert=lambda v: jnp.where(np.tri(d, dtype=bool), jax.vmap(lambda u: u[src])(v), 0),
        args=(normal(1500, r.size),),
        rtol=0.0,
    )


def conv2d_big_kernel():
    """direct 2-D convolution with a big kernel -> FFT."""
    import jax.scipy.signal as sig

    def expert(img, psf):
        s = (160, 160)
        return jnp.fft.irfft2(jnp.fft.rfft2(img, s) * jnp.fft.rfft2(psf, s), s)[15:143, 15:143]

    return Case(
        plain=lambda img, psf: sig.convolve(img, psf, mode="same", method="direct"),
        expert=expert,
        args=(normal(128, 128), normal(31, 31, seed=1)),
        rtol=1e-4,
        options={"numerics": "fast"},
    )
