"""Sorts, windows and layouts on both sides of the sizes where their rewrites begin and cease to pay.

There are no experts: the claim is that no point is slower than `jax.jit`. A case is named for its
program and the types of its arguments, such as `argsort__f64x8`.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from case import Case, integers, normal
from jax import lax

_MAKERS = {
    "f": normal,
    "h": lambda *shape, seed: normal(*shape, seed=seed).astype(jnp.bfloat16),
    "c": lambda *shape, seed: normal(*shape, seed=seed) + 1j * normal(*shape, seed=seed + 9),
    "i": lambda *shape, seed: integers(2**20, *shape, seed=seed),
    "b": lambda *shape, seed: integers(256, *shape, seed=seed).astype(jnp.int8),
}


def _sweep(name, plain, points, **options):
    """Declares a case for each point. A point lists its arguments: a letter of `_MAKERS`, then a shape."""

    def declare(point):
        def case():
            specs = enumerate(point.split("_"))
            args = tuple(_MAKERS[x[0]](*map(int, x[1:].split("x")), seed=seed) for seed, x in specs)
            return Case(plain, args, rtol=2e-2 if "h" in point else 1e-3, options=options)

        case.__name__ = case.__qualname__ = f"{name}__{point}"
        globals()[case.__name__] = case

    for point in points.split():
        declare(point)


_sweep("sort", jnp.sort, "f256 f512 f64x8 f4096x2 f4096x12 f4096x13 f200x3 f32x16 h4096 i4096x12 b4096x8")
_sweep("sort_with_nan", lambda x: jnp.sort(x.at[..., 0].set(-np.nan)), "f512 f1024x16")
_sweep("sort_columns", lambda x: jnp.sort(x, 0), "f12x4096 f512x64")
_sweep("argsort", jnp.argsort, "f512 f64x8 f4096x12 f4096x13 i512 i4096x16 i65536 b65536")
_sweep("argsort_of_sorted", lambda x: jnp.argsort(jnp.cumsum(x & 1)), "i65536")
_sweep("lexsort", jnp.lexsort, "f2x512 f2x16384 i2x16384")
_sweep("ranks", lambda x: jnp.argsort(jnp.argsort(x)), "f512 f4096x4 f65536")
_sweep("smallest", lambda x: jnp.sort(x)[..., 0], "f512 f1024x32 f1024x33 i1024x40")
_sweep("nearest", lambda x: jnp.argsort(x)[..., :8], "f512 f256x63 f256x64 i256x64 f4x8x1024")
_sweep("median", lambda x: jnp.median(x, -1), "f512 f64x9 f1024x32 f256x127 f256x128 f4x128 f65536")
_sweep("integer_rank", lambda x: jnp.sort(x)[..., 60], "i512 i64x128 i16384")
_sweep("top_4", lambda x: lax.top_k(x, 4), "i512 i1024x9 i1024x32 h1024x32 f64x8 f4096x4 f4096x12")
_sweep("top_k_filter", lambda x: jnp.where(x < lax.top_k(x, 40)[0][:, -1:], 0, x), "f1x512 f8x32768")
_sweep("top_70", lambda x: lax.top_k(x, 70), "f64x256 i64x256 f64x280")
_sweep("top_40", lambda x: lax.top_k(x, 40), "f64x128 i64x320")
_sweep("argmax", lambda x: x.argmax(-1), "f256x128 f32768 f1024x1024")
_TABLES = "f2_f4096 f32_f4096 f33_f8192 f33_f16384 f33_f32768 f1024_f65536"
_sweep("search", lambda t, x: jnp.searchsorted(jnp.sort(t), x), _TABLES)
_sweep("histogram", lambda x: jnp.histogram(x, 100)[0], "f4096 f65536")


def _convolve(x, w, stride=1, layout=("NHWC", "HWIO", "NHWC")):
    numbers = lax.conv_dimension_numbers(x.shape, w.shape, layout)
    groups = x.shape[numbers.lhs_spec[1]] // w.shape[numbers.rhs_spec[1]]
    return lax.conv_general_dilated(x, w, (stride, stride), "SAME", None, None, numbers, groups)


def _layers(x, kernels):
    return lax.scan(lambda x, w: (jnp.tanh(_convolve(x, w) / 6), None), x, kernels)[0]


def _gradient(fun, argnums=0):
    return jax.grad(lambda *args: jnp.sum(fun(*args) ** 2), argnums)


def _pool(combine, identity, size, stride):
    return lambda x: lax.reduce_window(x, identity, combine, (1, size, size, 1), (1, stride, stride, 1), "SAME")


def _smoothing(taps, padding):
    return lambda x: lax.reduce_window(x, 0.0, lax.add, (1, taps, 1), (1, 1, 1), padding)


_DEPTHWISE = "f1x16x16x16_f3x3x1x16 f2x32x32x2_f5x5x1x2 f2x16x16x32_f9x9x1x32 h2x16x16x32_h3x3x1x32"
_GROUPED = "f2x16x16x32_f3x3x8x32 f2x16x16x32_f3x3x16x32 f2x16x16x16_f3x3x1x128"
_DENSE = "f2x32x32x1_f3x3x1x16 f2x32x32x3_f3x3x3x5 f2x48x48x4_f3x3x4x4 f4x32x32x64_f1x1x64x2"
_sweep("convolution", _convolve, f"{_DEPTHWISE} {_GROUPED} {_DENSE}")
_sweep("convolutions_in_scan", _layers, "f8x32x32x4_f8x3x3x4x4 f8x32x32x3_f8x3x3x3x3")
_sweep("convolution_gradient", _gradient(_convolve, (0, 1)), f"f1x16x16x16_f3x3x1x16 {_GROUPED}")
_STRIDED = "f4x32x32x16_f3x3x1x16 f4x64x64x1_f3x3x1x4 f4x64x64x3_f3x3x3x1 f4x64x64x3_f3x3x3x3"
_sweep("strided_gradient", _gradient(lambda x, w: _convolve(x, w, 2), (0, 1)), _STRIDED)
_sweep("channels_first", _gradient(lambda x, w: _convolve(x, w, 1, None), (0, 1)), "f4x32x8x8_f32x1x3x3")
_sweep("filter", jnp.convolve, "f4096_f3 f4096_f32 f65536_f32 f65536_f33")
_sweep("blur", jax.scipy.signal.convolve2d, "f64x64_f2x2 f64x64_f15x15 f96x96_f49x49")
_sweep("fast_filter", jnp.convolve, "f4096_f140 f65536_f140 f65536_f2048", numerics="fast")
_sweep("fast_blur", jax.scipy.signal.convolve2d, "f128x128_f15x15 f128x128_f21x21", numerics="fast")
_sweep("moving_sum", lambda x: jnp.convolve(x, jnp.ones(25)), "f4096 f65536")
_sweep("box_blur", lambda x: jax.scipy.signal.convolve2d(x, jnp.ones((5, 5)) / 25), "f64x64 f512x512")
_sweep("separable_blur", lambda x, g: jax.scipy.signal.convolve2d(x, jnp.outer(g, g)), "f64x64_f5 f128x128_f63")
_IMAGES = "f1x32x32x12 f1x32x32x16 f8x48x48x16 f8x48x48x24 f1x128x128x1 f8x64x64x3 h4x32x32x16"
_sweep("max_pool", _pool(lax.max, -np.inf, 2, 2), _IMAGES)
_sweep("own_pool", _pool(jnp.maximum, -np.inf, 3, 2), "f1x32x32x8 f8x48x48x32")
_sweep("average_pool", _pool(lax.add, 0.0, 8, 8), "f2x32x32x16 f1x256x256x1 f8x8x8x64")
_sweep("neighbour_sums", _pool(lax.add, 0.0, 2, 1), "f8x48x48x6 f8x48x48x8 f8x48x48x32")
for taps, padding in itertools.product((3, 13), ("SAME", "VALID")):
    _sweep(f"smooth_{taps}_{padding.lower()}", _smoothing(taps, padding), "f64x2048x1 f8x512x32")
_sweep("box_filter", _pool(lax.add, 0.0, 31, 1), "f1x32x32x1 f1x128x128x1")
_sweep("max_pool_gradient", _gradient(_pool(lax.max, -np.inf, 3, 2)), "f1x16x16x1 f2x32x32x16")
_sweep("average_pool_gradient", _gradient(_pool(lax.add, 0.0, 2, 2)), "f2x32x32x16 f8x32x32x64 f8x64x64x3")
_sweep("triangle", lambda x: jnp.tri(len(x)) @ x, "f256 f256x3 f256x64 f256x2048")
_sweep("masked_sum", lambda x: jnp.sum(jnp.tri(x.shape[-1]) * x[..., None, :], -1), "f256 f2048 f8x256")


def _pair_energy(x):
    return jnp.sum(jnp.exp(-jnp.sum((x[:, None] - x) ** 2, -1)))


def _diffuse(u, axis=0):
    for _ in range(4):
        u = u + 0.1 * (jnp.roll(u, 1, axis) + jnp.roll(u, -1, axis) - 2 * u)
    return u


def _balance(x):
    x = jnp.exp(x)
    for axis in (-2, -1) * 4:
        x /= x.sum(axis, keepdims=True)
    return x


def _gated(xs, w, u):
    def step(h, x):
        keep, gate, new = jnp.split((x @ w + h @ u) / 16, 3, -1)
        return (jax.nn.sigmoid(keep) * h + jnp.tanh(new * jax.nn.sigmoid(gate)),) * 2

    return lax.scan(step, xs[0], xs)[1]


def _spread_columns(x):
    return jnp.zeros((len(x), 4 * x.shape[1])).at[:, np.arange(x.shape[1]) * 7 % (4 * x.shape[1])].set(x)


_sweep("pair_forces", jax.grad(_pair_energy), "f91x2 f74x3 f148x3 f128x4 f46x8 f256x8 f256x9")
_CLOUDS = "f3000x10_f3000x10 f3000x3_f3000x3"
_sweep("kernel_density", lambda x, y: jnp.exp(-jnp.sum((x[:, None] - y) ** 2, -1)).sum(1), _CLOUDS)
_sweep("short_softmax", jax.nn.softmax, "f8192x2 f2048x8 f65536x8 f4096x6x6 f1024x32x6")
_sweep("sinkhorn", _balance, "f4096x6x6 f256x64x3 f16384x6")
_sweep("short_sum", lambda x: jnp.sum(x, -1), "f8192x2 f2048x8 f65536x8 i65536x8")
_sweep("column_sums", lambda x: x.sum(-2), "f64x16384 f64x16385 f2x20000 f300x20000 f4x20x20000 i64x20000")
_sweep("column_softmax", lambda x: jax.nn.log_softmax(2 * x, 0), "f8x20000 f32x20000")
_sweep("column_maxima", lambda x: jnp.tanh(x).max(0), "f64x20000")
_sweep("block_maxima", lambda x: x.reshape(-1, 2, 16, 2, x.shape[-1]).max((1, 3)), "f512x32x10 f64x32x64 f2048x32x32")
_sweep("best_of_copies", lambda x: jnp.broadcast_to(x, (64, *x.shape)).argmax(-1), "f4x4 f128x128")
_sweep("few_rows_norm", lambda x: x / jnp.linalg.norm(x, axis=-2, keepdims=True), "f4096x3x16 f1024x3x64")
_sweep("few_rows_softmax", lambda x: jax.nn.softmax(2 * x, -2), "f9x16384 f2048x9x10 f4x262144")
_sweep("running_sum", lambda x: jnp.cumsum(x, 0), "f16x512 f16x16384 f65x128 f2048x4 f65536x4 i2048x4")
_sweep("running_maximum", lambda x: lax.cummax(x, 1), "f16x512 f512x16 f16x16384 f16384x16 f1024x1024")
_sweep("running_row_sum", lambda x: jnp.cumsum(x, 1), "f16x512 f16x16384 f512x1024 f1024x1024 f8x256x64")
_sweep("constant_scatter", _spread_columns, "f128x128 f16x4096 f256x256 f16384x4 f2048x256")
_sweep(
    "segment_sums",
    jax.vmap(lambda x, segments: jax.ops.segment_sum(x, segments & 1023, 1024), (0, None)),
    "f4x4096_i4096 f64x256_i256 f64x4096_i4096",
)
_sweep("int8_product", lambda a, b: a.astype(jnp.int32) @ b.astype(jnp.int32), "b48x48_b48x48 b512x48_b48x512")
_sweep("byte_product", lambda a, b: (a & 255) @ (b & 255), "i48x48_i48x48 i256x256_i256x256")
_sweep("complex_product", jnp.matmul, "c256x256_c256x256 f32x32_c32x32 f512x32_c32x512 c512x512_f512x32")
_SEQUENCES = "f16x32x256_f16x32x4 f200x16x256_f200x16x16"
_sweep("sequences_times_thin", lambda a, b: jnp.einsum("btd,btk->dk", a, b), _SEQUENCES)
_sweep("transpose_times_vector", _gradient(lambda a, v: a.T @ v, (0, 1)), "f50000x3_f50000 f10000x16_f10000")
_SHARED = "f8x256_f256x256_f256x256 f128x64_f64x64_f64x64 f1024x256_f256x256_f256x256"
_sweep("shared_factor", lambda x, a, b: x @ a + x @ b, _SHARED)
_sweep("trace_of_entries", lambda x: jnp.trace(jnp.exp(x @ x.T / 64)), "f16x8 f64x8 f1024x64")
_sweep("vector_times_transpose", lambda w, h: h @ w.T, "f64x64_f64 f768x768_f768 f768x768_f1x768")
_sweep(
    "transpose_times_thin",
    lambda a, b: a.T @ b,
    "f256x512_f256x32 f4096x32_f4096x2 f16x8192_f16x32 f16x8192_f16x2 f128x1024_f128x32 f999x999_f999x8",
)
_CELLS = "f50x1x128_f128x384_f128x384 f50x4x32_f32x96_f32x96 f50x4x128_f128x384_f128x384 f20x16x64_f64x192_f64x192"
_sweep("gated_cell", _gated, _CELLS)
_sweep("stencil_chain", _diffuse, "f512 f65536 f256x256")
_sweep("stencil_chain_along_rows", lambda u: _diffuse(u, 1), "f16x32 f128x64 f128x127 f128x128")
_sweep(
    "fast_distances",
    lambda x, y: jnp.sum((x[:, None] - y) ** 2, -1),
    "f16x16_f16x16 f256x9_f256x9 f2x64_f1024x64",
    numerics="fast",
)
