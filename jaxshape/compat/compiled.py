"""The memory that XLA's compiled form of a jaxpr takes, with what its library kernels allocate unseen."""

import math
import os
import re
from collections import Counter
from typing import NamedTuple

from jaxshape.compat import VERSION, ClosedJaxpr, is_array
from jaxshape.compat.devices import Layout, default_machine, lower_alone
from jaxshape.compat.distributed import is_on_a_shard
from jaxshape.compat.hlo import Instruction, assigned_bytes, computations
from jaxshape.compat.workspace import TARGETS, Kernel, concurrent_bytes, kernel_bytes, thread_count

_LIBRARY_CALL = re.compile(r"kind=kCustom, calls=%([\w.-]+)")
_TARGET = re.compile(r'custom_call_target="(?:lapack_[sdcz](\w+)_ffi|([^"]*))"')
_PRODUCTS = ("dot", "convolution")
_LIBRARY_TILES = VERSION >= (0, 11)  # most regions, so that their inner values stay in cache
_LIBRARY_PACKS_WHOLE = VERSION >= (0, 12)  # the right operand of a long sum, or of a sum over the rows of the left
_BLOCK = 8 * 2**20  # the library packs or reduces a larger operand a block at a time
_LONG_SUM = 4096  # terms
_PACKED_WIDTH = 256  # bytes of each row of the right operand that one thread packs
_PACKED_TERMS = 640  # of every row and column, for the products that are left to Eigen
_FEW_ROWS = 16  # a product with no more rows reads its other operand where it is
_GROUPED_COPIES = 4  # of the input, that the groups of a convolution take as they run side by side

Instructions = dict[str, Instruction]


class Peak(NamedTuple):
    """The peak memory of a compiled program, in bytes beyond the arguments."""

    assigned: int  # XLA's own buffers
    library: int = 0  # the most that products and the regions around them may add
    kernels: int = 0  # the most that sorts, FFTs and custom calls may add

    @property
    def at_most(self) -> int:
        """An upper bound, with the measured margin for threads' stacks and blocks."""
        return sum(self) + min(self.library, _BLOCK // 2) + min(self.assigned // 4, 2**20)

    @property
    def likely(self) -> int:
        return self.assigned + (0 if _LIBRARY_TILES else self.library)


def compiled_peak(jaxpr: ClosedJaxpr, platform: str, layout: Layout | None = None) -> Peak | None:
    """The peak of a jaxpr on one device. None if it cannot be compiled here by itself, or the backend does not tell."""
    is_alone = all(is_array(aval) and aval.sharding.mesh.empty for aval in (*jaxpr.in_avals, *jaxpr.out_avals))
    if not (is_alone or layout) or (platform,) != default_machine().platforms or is_on_a_shard():
        return None
    compiled = lower_alone(jaxpr, layout).compile()
    if (assigned := assigned_bytes(compiled)) is None:
        return None
    return cpu_peak(assigned, compiled.as_text() or "") if platform == "cpu" else Peak(assigned)


def cpu_peak(assigned: int, hlo: str) -> Peak:
    """The peak of a program on CPU, from its HLO.

    XLA hands products, sorts and whole regions to libraries, whose buffers it does not report.
    """
    regions = set(_LIBRARY_CALL.findall(hlo))
    sizes = [0, 0]
    kernels: dict[str, int] = {}  # for each computation. Those that are called stand before their callers
    for name, found in computations(hlo).items():
        packed = [_packed_bytes(x, found, name in regions) for x in found.values() if x.opcode in _PRODUCTS]
        sizes += [_inner_bytes(found) + max(packed, default=0)] if name in regions else packed
        kernels[name] = concurrent_bytes((key, x.operands, _own_bytes(x, found, kernels)) for key, x in found.items())
    second, first = sorted(sizes)[-2:]
    return Peak(assigned, first + min(second, _BLOCK), max(kernels.values(), default=0))  # two may run at once


def _own_bytes(x: Instruction, found: Instructions, called: dict[str, int]) -> int:
    """What an instruction's kernel allocates, or else the computations that it calls."""
    if x.opcode not in ("sort", "fft", "custom-call"):
        return max((called.get(name, 0) for name in x.callees), default=0)
    operands = [array for name in x.operands for array in found[name].arrays]
    name, rank = x.opcode, len(operands[0].shape) if operands else 0
    if target := _TARGET.search(x.attributes):
        name = TARGETS.get(target[1] or target[2], "unknown")
    axes = x.numbers("dimensions") if name == "sort" else range(rank - (len(x.numbers("fft_length")) or 1), rank)
    return kernel_bytes(Kernel(name, operands, x.arrays, axes))


def _inner_bytes(found: Instructions) -> int:
    """The bytes that a library stores while it runs a region.

    Those are what products read, and what they and reductions write.
    """
    stored = {name for name, x in found.items() if x.opcode in (*_PRODUCTS, "reduce")}
    stored |= {name for x in found.values() if x.opcode in _PRODUCTS for name in x.operands}
    reads = Counter(name for x in found.values() for name in set(x.operands))
    tiled = {name for name, count in reads.items() if count > 1}
    tiled |= {x.operands[0] for x in found.values() if x.opcode == "reduce"}
    unassigned = {name: x.nbytes for name, x in found.items() if x.opcode != "parameter" and not x.is_root}
    total = lambda names: sum(unassigned.get(name, 0) for name in names)
    return total(stored) + max(min(total(tiled - stored), _BLOCK), _slices_bytes(found))


def _slices_bytes(found: Instructions) -> int:
    """The bytes that threads may copy around a reduction: one slice of every value's leading axis each."""
    opcodes = {x.opcode for x in found.values()} - {"parameter"}
    if _LIBRARY_TILES or not opcodes > {"reduce"}:
        return 0
    threads = os.cpu_count() or 1
    arrays = [array for x in found.values() for array in x.arrays if array.shape and array.size]
    return sum(x.nbytes * min(threads, x.shape[0]) // x.shape[0] for x in arrays)


def _packed_bytes(product: Instruction, found: Instructions, is_in_region: bool) -> int:
    """The copies of its operands that a product makes, in the order in which its kernel reads them."""
    left, right = (found[name].arrays[0] for name in product.operands[:2])
    if product.opcode == "convolution":
        return left.nbytes * (_GROUPED_COPIES if "_group_count=" in product.attributes else 1) + right.nbytes
    block = min(max(left.nbytes, right.nbytes), _BLOCK // 2)
    if not left.size or not right.size:
        return block
    summed, batch = product.numbers("lhs_contracting_dims"), product.numbers("lhs_batch_dims")
    terms, count = (math.prod(left.shape[axis] for axis in axes) for axes in (summed, batch))
    rows, columns = (x.size // (terms * count) for x in (left, right))
    if not is_in_region:
        panels = min(terms, _PACKED_TERMS) * (rows + columns) * right.itemsize
        return block if min(rows, columns) <= _FEW_ROWS else max(panels, min(max(left.nbytes, right.nbytes), _BLOCK))
    if rows <= _FEW_ROWS and len(right.shape) - 1 not in product.numbers("rhs_contracting_dims"):
        return block
    is_whole = _LIBRARY_PACKS_WHOLE and (terms > _LONG_SUM or len(left.shape) - 1 not in summed)
    return max(block, right.nbytes if is_whole else min(right.nbytes, terms * _PACKED_WIDTH * thread_count()))
