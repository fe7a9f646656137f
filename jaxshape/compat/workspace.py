"""Bounds on what XLA's library kernels allocate by themselves on CPU, which is in no analysis of XLA's.

`benchmarks/scripts/workspace.py` measures each kernel against its bound. Run it on each new JAX.
"""

import math
import os
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

import jax

from jaxshape.compat import VERSION
from jaxshape.compat.hlo import Array

_SORTS_IN_OWN_TYPES = VERSION >= (0, 12, 2)  # earlier versions hold each element in 16 bytes
_FFT_ROWS = 16  # that one thread copies, or transforms side by side in vector registers
_BLAS_BUFFER = 16 * 2**20  # into which each thread packs matrices
_PANEL = 64  # rows or columns that a blocked LAPACK routine works on


class Kernel(NamedTuple):
    """One call of a library."""

    name: str  # that of JAX's primitive. An unknown one is taken to copy its operands and results
    operands: Sequence[Array]
    results: Sequence[Array]
    axes: Sequence[int] = ()  # those that it sorts or transforms


def thread_count() -> int:
    """The size of XLA's pool of threads, at most."""
    return max(os.cpu_count() or 1, jax.local_device_count())


def kernel_bytes(kernel: Kernel) -> int:
    if not all(x.nbytes for x in kernel.operands[:1]):
        return 0
    return KERNELS.get(kernel.name, _copies)(kernel)


def concurrent_bytes(steps: Iterable[tuple[Hashable, Iterable[Hashable], int]]) -> int:
    """The most that steps take at one time. Each is a name, those of the earlier steps that it reads, and its bytes.

    XLA runs independent steps on several threads. So the steps are put in chains, of which only one step can run.
    """
    waits_for: dict[Hashable, int] = {}  # a bit for each step that takes memory
    largest: dict[int, int] = {}  # of each chain, by the bit of its last step
    count = 0
    for name, operands, size in steps:
        bits = 0
        for operand in operands:
            bits |= waits_for.get(operand, 0)
        if size:
            own, count = 1 << count, count + 1
            chain = max((last for last in largest if last & bits), key=largest.__getitem__, default=0)
            largest[own] = max(largest.pop(chain, 0), size)
            bits |= own
        waits_for[name] = bits
    return sum(sorted(largest.values())[-thread_count() :])


def _copies(kernel: Kernel) -> int:
    return sum(x.nbytes for x in (*kernel.operands, *kernel.results))


def _sort(kernel: Kernel) -> int:
    """The workspace of a sort.

    Each thread has a buffer for merging one row, and may copy the row out of the operands.
    """
    first, sizes = kernel.operands[0], [x.itemsize for x in kernel.operands]
    if len(sizes) == 1 and first.is_integer:
        element = 2 * first.itemsize
    elif _SORTS_IN_OWN_TYPES:  # more than two operands are sorted through their indices
        element = 2 * sum(sizes) if len(sizes) <= 2 else 16 + 2 * max(sizes)
    else:
        element = 16 * len(sizes) + sum(sizes)
    return element * min(first.size, first.shape[kernel.axes[0]] * thread_count())


def _top_k(kernel: Kernel) -> int:
    """The workspace of `top_k`: the indices of one row. For any type but float32, XLA sorts the values with them."""
    x = kernel.operands[0]
    if x.itemsize == 4 and not x.is_integer:
        return 4 * x.shape[kernel.axes[0]]
    return _sort(kernel._replace(operands=[x, Array(x.shape, 4, is_integer=True)]))


def _fft(kernel: Kernel) -> int:
    """The workspace of an FFT, which does one axis at a time.

    A length with a large prime factor takes a convolution of twice that length (Bluestein's method).
    """
    (operand,), (result,) = kernel.operands, kernel.results
    signal, spectrum = sorted((operand, result), key=lambda x: x.itemsize)
    sizes, threads = [0], thread_count()
    for axis in kernel.axes:
        is_last = axis == len(signal.shape) - 1
        array = signal if is_last else spectrum
        length = array.shape[axis]
        rows = array.size // max(length, 1)
        row = 2 * length + 7 * min(length, _FFT_ROWS * _largest_prime_factor(length))
        together = min(rows, _FFT_ROWS * threads)
        if array.itemsize < spectrum.itemsize:
            sizes.append(together * row)
        else:
            sizes.append(min(rows, threads) * row + (0 if is_last else together * length))
    is_copied = len(kernel.axes) > 1 and result.itemsize < operand.itemsize
    return max(sizes) * spectrum.itemsize + is_copied * operand.nbytes


def _largest_prime_factor(number: int) -> int:
    factor = 2
    while factor * factor <= number:
        if number % factor:
            factor += 1
        else:
            number //= factor
    return number


def _lapack(squares: int = 0, copies: int = 0) -> Callable[[Kernel], int]:
    """The bound for a LAPACK routine that works in so many squares of the shorter side and copies of the matrix.

    Each thread takes one matrix of a batch at a time. Panels and the buffers of BLAS come on top.
    """

    def bound(kernel: Kernel) -> int:
        first, threads = kernel.operands[0], thread_count()
        batch = len(first.shape) - 2
        shape = max((x.shape[batch:] for x in (*kernel.operands, *kernel.results)), key=math.prod)
        matrix = math.prod(shape) * first.itemsize
        packed = min(matrix, _BLAS_BUFFER * threads + _PANEL * max(shape) * first.itemsize)
        work = squares * min(first.shape[batch:]) ** 2 + copies * math.prod(first.shape[batch:])
        return (work * first.itemsize + packed) * min(math.prod(first.shape[:batch]), threads)

    return bound


_IN_PLACE = "cholesky lu geqrf geqp3 householder_product ormqr solve triangular_solve schur hessenberg tridiagonal"
KERNELS: dict[str, Callable[[Kernel], int]] = {
    "sort": _sort,
    "top_k": _top_k,
    "approx_top_k": _top_k,
    "fft": _fft,
    "svd": _lapack(squares=4, copies=1),
    "eigh": _lapack(squares=2),
    "eig": _lapack(squares=3),
    **dict.fromkeys(_IN_PLACE.split(), _lapack()),
    **dict.fromkeys(["tridiagonal_solve", "lgamma", "digamma"], lambda _: 0),
}
# The targets of XLA's custom calls. Those of LAPACK go by their routine, without the letter for the type.
TARGETS = {
    **{"TopK": "top_k", "cpu_lgamma_ffi": "lgamma", "cpu_digamma_ffi": "digamma"},
    **{"geqrf": "geqrf", "geqp3": "geqp3", "ormqr": "ormqr"},
    **{"gesdd": "svd", "gesvd": "svd", "syevd": "eigh", "heevd": "eigh", "geev": "eig", "gees": "schur"},
    **{"potrf": "cholesky", "getrf": "lu", "trsm": "triangular_solve", "gtsv": "tridiagonal_solve"},
    **{"orgqr": "householder_product", "ungqr": "householder_product", "unmqr": "ormqr"},
    **{"gehrd": "hessenberg", "sytrd": "tridiagonal", "hetrd": "tridiagonal"},
}
