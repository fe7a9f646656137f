"""Measures what XLA's library kernels allocate by themselves on CPU, against the bounds of `memory_limit`.

python benchmarks/scripts/workspace.py [part of a name ...]

Each case runs under `jax.jit`. Its workspace is the growth of resident memory, less the buffers that XLA assigns. The
first call also pays for what a library keeps, such as the plan of an FFT. Exits with 1 if a call exceeds its bound.
Needs Linux with glibc.
"""

import functools
import gc
import math
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.lax import linalg

from jaxshape.compat.compiled import cpu_peak
from jaxshape.compat.hlo import assigned_bytes
from jaxshape.tools.measure.call import Call
from jaxshape.tools.measure.memory import resident_bytes, return_freed_memory_at_once

MIB = 2**20
SETUP = 4 * MIB  # what the process keeps from a first call: code, stacks, and the buffers of BLAS
N, PRIME = 2**19, 500_009
CASES = {}


def case(name, fun, *types):
    """A type is a dtype followed by a shape."""
    shown = " ".join(f"{dtype}{list(shape)}".replace(" ", "") for dtype, *shape in dict.fromkeys(types))
    CASES[f"{name} {shown}"] = fun, types


def sort(*xs, axis=-1, **options):
    return lax.sort(xs, axis % xs[0].ndim, **options)


for count, length in (1, N), (2, N), (3, N // 2), (8, N // 8), (18, N // 8), (30, N // 16):
    case(f"sort of {count}", sort, *[("f4", length)] * count)
case("sort unstable", functools.partial(sort, is_stable=False), *[("f4", N)] * 2)
case("sort", sort, ("i4", 2 * N))
case("sort", sort, ("u1", 2 * N))
case("sort", sort, ("c8", N // 2))
case("sort of columns", functools.partial(sort, axis=0), ("i4", N, 2))
case("sort of columns unstable", functools.partial(sort, axis=0, is_stable=False), *[("f4", N // 2, 2)] * 2)
case("sort of columns", functools.partial(sort, axis=0), *[("f8", N // 4, 2)] * 3)
case("argsort", jnp.argsort, ("f8", N // 2))
case("argsort", jnp.argsort, ("f4", 4, N // 4))
case("argsort", jnp.argsort, ("f4", 512, 1024))
case("argsort of columns", lambda x: jnp.argsort(x, 0), ("f4", N // 4, 4))
case("argsort in a scan", lambda x: lax.map(jnp.argsort, x), ("f4", 2, N // 2))
case("argsort in a branch", lambda x: lax.cond(x[0] < 9, jnp.argsort, lambda x: x.astype(int), x), ("f4", N // 2))
case("argsorts side by side", lambda *xs: [jnp.argsort(x) for x in xs], *[("f4", N // 4)] * 4)
case("permutation", lambda x: jax.random.permutation(jax.random.key(0), x), ("f4", N // 2))
for shape in ("f4", 8 * N), ("f4", 4, 4 * N), ("f8", N // 2), ("i4", N // 2), ("f2", N // 2):
    case("top_k", lambda x: lax.top_k(x, 10), shape)
case("top_k of half", lambda x: lax.top_k(x, N), ("f4", 2 * N))
case("approx_max_k", lambda x: lax.approx_max_k(x, 10), ("f4", N))
case("approx_min_k", lambda x: lax.approx_min_k(x, 10), ("f4", N))

for length in 2 * N, 3**12, PRIME, 2 * 250_007, 499 * 1009:
    case("fft", jnp.fft.fft, ("c8", length))
    case("rfft", jnp.fft.rfft, ("f4", length))
    case(f"irfft to {length}", functools.partial(jnp.fft.irfft, n=length), ("c8", length // 2 + 1))
for length in 3 * 100_003, 8 * 65_537, 32 * 16_411, 727**2:
    case("composite fft", jnp.fft.fft, ("c8", length))
    case("composite rfft", jnp.fft.rfft, ("f4", length))
case("composite fftn", jnp.fft.fftn, ("c8", 32_771, 64))
case("ifft", jnp.fft.ifft, ("c16", 262_147))
case("rfft", jnp.fft.rfft, ("f8", 262_147))
for shape in (2, 131_101), (4, 131_101), (16, 65_537), (64, 32_768), (16, N // 4), (1024, 1024):
    case("fft", jnp.fft.fft, ("c8", *shape))
    case("rfft", jnp.fft.rfft, ("f4", *shape))
for shape in (1024, 2048), (65_537, 16), (N // 4, 16), (131_101, 2), (2, 131_101), (128, 128, 128):
    case("fftn", jnp.fft.fftn, ("c8", *shape))
    case("rfftn", jnp.fft.rfftn, ("f4", *shape))
    case("irfftn", jnp.fft.irfftn, ("c8", *shape))
case("irfft2", jnp.fft.irfft2, ("c8", 32, 256, 257))

SQUARE, TALL, WIDE = (768, 768), (16_384, 64), (64, 16_384)
for shape in ("f4", *SQUARE), ("c8", 512, 512), ("f8", 4, 384, 384), ("f4", *TALL), ("f4", *WIDE), ("c8", *TALL):
    case("svd", functools.partial(linalg.svd, full_matrices=False), shape)
    case("svd values", functools.partial(linalg.svd, compute_uv=False), shape)
    case("qr", functools.partial(linalg.qr, full_matrices=False), shape)
    case("qr pivoted", functools.partial(linalg.qr, full_matrices=False, pivoting=True), shape)
    case("lu", linalg.lu, shape)
case("svd full", linalg.svd, ("f4", 2048, 64))
case("svd by qr", functools.partial(linalg.svd, algorithm=linalg.SvdAlgorithm.QR), ("f4", 384, 384))
case("qr full", linalg.qr, ("f4", 2048, 64))
for shape in ("f4", 1024, 1024), ("c8", *SQUARE), ("f8", 4, 384, 384):
    case("eigh", linalg.eigh, shape)
    case("cholesky", lambda x: linalg.cholesky(x + 99 * jnp.eye(x.shape[-1], dtype=x.dtype)), shape)
    case("triangular_solve", lambda a, b: linalg.triangular_solve(a / 999, b, unit_diagonal=True), shape, shape)
    case("hessenberg", linalg.hessenberg, shape)
    case("tridiagonal", linalg.tridiagonal, shape)
for shape in ("f8", 512, 512), ("c16", 320, 320):
    case("eig", linalg.eig, shape)
    case("eigvals", jnp.linalg.eigvals, shape)
    case("schur", linalg.schur, shape)
case("tridiagonal_solve", lambda d, b: linalg.tridiagonal_solve(d, d + 9, d, b), ("f4", 2 * N), ("f4", 2 * N, 2))
solve_left = lambda a, b: linalg.triangular_solve(a / 999, b, unit_diagonal=True, left_side=True)
case("long triangular_solve", solve_left, ("f4", 256, 256), ("f4", 256, 16_384))
case("long cholesky", lambda x: linalg.cholesky(x + 99 * jnp.eye(2560, dtype="f4")), ("f4", 2560, 2560))
case("long lu", linalg.lu, ("f4", 2560, 2560))
case("long ormqr", lambda a, c: linalg.ormqr(a / 99, a[0], c), ("f4", 64, 64), ("f4", 64, 65_536))
case("solve", jnp.linalg.solve, ("f4", 2**16, 4, 4), ("f4", 2**16, 4, 4))
case("eigh", linalg.eigh, ("f4", 2**15, 4, 4))

same = lambda x, w, **options: lax.conv_general_dilated(x, w, (1,) * (x.ndim - 2), "SAME", **options)
for dtype in "f4", "f2", "f8":
    case("convolution", same, (dtype, 4, 16, 128, 128), (dtype, 16, 16, 3, 3))
case("convolution", same, ("f4", 1, 1, N // 2), ("f4", 1, 1, 129))
case("convolution", same, ("f4", 1, 2, 256, 256), ("f4", 2, 2, 15, 15))
case("convolution", same, ("f4", 1, 8, 32, 32, 32), ("f4", 8, 8, 5, 5, 5))
case("depthwise", functools.partial(same, feature_group_count=16), ("f4", 4, 16, 128, 128), ("f4", 16, 1, 3, 3))
convolution_gradient = jax.grad(lambda x, w: (same(x, w) ** 2).sum(), (0, 1))
case("convolution gradient", convolution_gradient, ("f4", 4, 8, 128, 128), ("f4", 8, 8, 5, 5))
case("grouped", functools.partial(same, feature_group_count=2), ("f4", 8, 16, 128, 128), ("f4", 16, 8, 3, 3))
case("grouped", functools.partial(same, feature_group_count=4), ("f4", 2, 4, 512, 512), ("f4", 4, 1, 5, 5))
case("grouped", functools.partial(same, feature_group_count=4), ("f4", 1, 4, 256, 256), ("f4", 64, 1, 3, 3))
case("widening convolution", same, ("f4", 4, 1, 256, 256), ("f4", 32, 1, 3, 3))
case("dilated convolution", functools.partial(same, rhs_dilation=(2, 2)), ("f4", 8, 8, 128, 128), ("f4", 8, 8, 3, 3))
for dtype in "f4", "f8", "c8":
    case("product", jnp.matmul, (dtype, 64, 2048), (dtype, 2048, 2048))
for rows, inner, columns in (64, 65_536, 64), (64, 32_768, 256), (16, 8192, 1024), (32, 2**18, 8), (64, 8192, 1024):
    case("long product", jnp.matmul, ("f4", rows, inner), ("f4", inner, columns))
case("long product", jnp.matmul, ("f8", 32, 32_768), ("f8", 32_768, 128))
case("long product", jnp.matmul, ("c8", 32, 32_768), ("c8", 32_768, 64))
case("long product", jnp.matmul, ("c8", 16, 1024), ("c8", 1024, 8192))
case("long product", jnp.matmul, ("c8", 8192, 512), ("c8", 512, 32))
case("long product", jnp.matmul, ("f4", 4, 64, 16_384), ("f4", 4, 16_384, 64))
case("broad product", jnp.matmul, ("c8", 256, 640), ("c8", 640, 8192))
case("broad product of a transpose", lambda x, y: x.T @ y, ("f4", 640, 1024), ("f4", 640, 8192))
case("broad product of a transpose", lambda x, y: x.T @ y, ("f4", 640, 16_384), ("f4", 640, 256))
case("long product of a transpose", lambda x, y: x.T @ y, ("f4", 65_536, 64), ("f4", 65_536, 64))
case("long product with a transpose", lambda x, y: x @ y.T, ("f4", 16, 65_536), ("f4", 128, 65_536))

case("scatter", lambda x, i: x.at[i].add(x), ("f4", 4 * N), ("i4", 4 * N))
case("gather", lambda x, i: x[i], ("f4", 4 * N), ("i4", 4 * N))
for name in "cumsum", "cummax", "cumlogsumexp":
    case(name, getattr(lax, name), ("f4", 4 * N))
case("cumsum", lax.cumsum, ("f4", 2048, 1024))
case("pooling", lambda x: lax.reduce_window(x, -np.inf, lax.max, (3, 3), (1, 1), "SAME"), ("f4", 2048, 1024))
noisy = lambda x, impl: x + jax.random.normal(jax.random.key(0, impl=impl), x.shape, "f4")
for generator in "threefry2x32", "rbg":
    case(f"draw by {generator}", functools.partial(noisy, impl=generator), ("f4", 4 * N))
case("lgamma and digamma", lambda x: lax.lgamma(x) + lax.digamma(x), ("f4", 4 * N))
case("callback", lambda x: jax.pure_callback(lambda x: x, x, x), ("f4", 8 * N))


def argument(rng, dtype, *shape):
    values = rng.standard_normal((2, math.prod(shape)), "f4").reshape(2, *shape)
    scaled = values[0] + 1j * values[1] if dtype[0] == "c" else values[0] * (1 if dtype[0] == "f" else 50)
    return jnp.asarray(scaled.astype(dtype))


def measure(fun, types):
    """The buffers that XLA assigns, the bound on the whole, and the peaks of the first call and of the second."""
    rng = np.random.default_rng(0)
    args = jax.block_until_ready(tuple(argument(rng, *x) for x in types))
    compiled = jax.jit(fun).lower(*args).compile()
    call, peak = Call(compiled, args), cpu_peak(assigned_bytes(compiled), compiled.as_text())
    gc.freeze()  # each measurement collects first, and need not walk JAX's caches
    peaks = []
    for _ in range(2):
        time.sleep(0.1)  # XLA's threads free what came before a moment after it is ready
        peaks.append(resident_bytes(call))
    return peak.assigned, peak.at_most, *peaks


def main(words):
    jax.config.update("jax_enable_x64", True)
    return_freed_memory_at_once()
    print(f"jax {jax.__version__}, in MiB{'assigned':>40}{'first':>8}{'second':>8}{'bound':>8}")
    exceeded = 0
    for name, (fun, types) in CASES.items():
        if words and not any(word in name for word in words):
            continue
        assigned, bound, first, second = measure(fun, types)
        is_over = first > bound + SETUP or second > bound + MIB
        exceeded += is_over
        beyond = "".join(f"{(x - assigned) / MIB:8.1f}" for x in (first, second, bound))
        print(f"{name:50}{assigned / MIB:8.1f}{beyond}{'  exceeded' * is_over}", flush=True)
    return int(exceeded > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
