"""The memory that XLA's compiled form of a jaxpr takes, with what its library kernels allocate unseen."""

import os
import re
from collections import Counter
from typing import NamedTuple

from jax._src import core

from jaxshape.ir.compat import VERSION, ClosedJaxpr, is_array
from jaxshape.ir.compat_devices import Layout, default_machine, lower_alone
from jaxshape.measure.hlo import array_bytes, assigned_bytes, computations

_LIBRARY_CALL = re.compile(r"kind=kCustom, calls=%([\w.-]+)")
_INSTRUCTION = re.compile(r"^  (ROOT )?%(\S+) = [a-z]+(\d*)\w*\[([\d,]*)\]\S* ([\w-]+)\(([^)]*)\)", re.MULTILINE)
_PRODUCTS = ("dot", "convolution")
_LIBRARY_TILES = VERSION >= (0, 11)  # most regions, so that their inner values stay in cache
_BLOCK = 8 * 2**20  # the library packs or reduces a larger operand a block at a time


class Instruction(NamedTuple):
    is_assigned: bool  # whether XLA itself gives it a buffer
    nbytes: int
    leading: int  # the size of its first axis, or 0 for a scalar
    opcode: str
    operands: list[str]


class Peak(NamedTuple):
    """Bytes beyond the arguments."""

    assigned: int  # XLA's own buffers
    library: int  # the most that library kernels may add

    @property
    def at_most(self) -> int:
        """With the margin by which resident memory was measured to exceed both: threads' stacks and blocks."""
        return self.assigned + self.library + min(self.library, _BLOCK // 2) + min(self.assigned // 4, 2**20)

    @property
    def likely(self) -> int:
        return self.assigned + (0 if _LIBRARY_TILES else self.library)


def compiled_peak(jaxpr: ClosedJaxpr, platform: str, layout: Layout | None = None) -> Peak | None:
    """On one device. None if the jaxpr cannot be compiled here by itself, or the backend does not tell."""
    is_alone = all(is_array(aval) and aval.sharding.mesh.empty for aval in (*jaxpr.in_avals, *jaxpr.out_avals))
    if not (is_alone or layout) or (platform,) != default_machine().platforms or core.nonempty_axis_env():
        return None
    compiled = lower_alone(jaxpr, layout).compile()
    if (assigned := assigned_bytes(compiled)) is None:
        return None
    return Peak(assigned, _library_bytes(compiled.as_text() or "") if platform == "cpu" else 0)


def _library_bytes(hlo: str) -> int:
    """On CPU, XLA hands products and whole regions to libraries, whose buffers are in no analysis."""
    regions = set(_LIBRARY_CALL.findall(hlo))
    sizes = [0, 0]
    for _, name, text in computations(hlo):
        found = _instructions(text)
        packed = [_packed_bytes(x, found) for x in found.values() if x.opcode in _PRODUCTS]
        sizes += [_inner_bytes(found) + max(packed, default=0)] if name in regions else packed
    second, first = sorted(sizes)[-2:]
    return first + min(second, _BLOCK)  # two may run at once


def _instructions(text: str) -> dict[str, Instruction]:
    return {
        name: Instruction(
            opcode == "parameter" or bool(root),
            array_bytes(bits, shape),
            int(shape.partition(",")[0] or 0),
            opcode,
            re.findall(r"%([\w.-]+)", operands),
        )
        for root, name, bits, shape, opcode, operands in _INSTRUCTION.findall(text)
    }


def _inner_bytes(found: dict[str, Instruction]) -> int:
    """A region stores what products read and what they and reductions write. It fuses or tiles the rest."""
    stored = {name for name, x in found.items() if x.opcode in (*_PRODUCTS, "reduce")}
    stored |= {name for x in found.values() if x.opcode in _PRODUCTS for name in x.operands}
    reads = Counter(name for x in found.values() for name in set(x.operands))
    tiled = {name for name, count in reads.items() if count > 1}
    tiled |= {x.operands[0] for x in found.values() if x.opcode == "reduce"}
    total = lambda names: sum(x.nbytes for name, x in found.items() if name in names and not x.is_assigned)
    return total(stored) + max(min(total(tiled - stored), _BLOCK), _slices_bytes(found))


def _slices_bytes(found: dict[str, Instruction]) -> int:
    """Around a reduction, a thread may copy one slice of the leading axis of every value. That may be all of it."""
    opcodes = {x.opcode for x in found.values()} - {"parameter"}
    if _LIBRARY_TILES or not opcodes > {"reduce"}:
        return 0
    threads = os.cpu_count() or 1
    return sum(x.nbytes * min(threads, x.leading) // x.leading for x in found.values() if x.leading)


def _packed_bytes(product: Instruction, found: dict[str, Instruction]) -> int:
    operands = [found[name].nbytes for name in product.operands]
    return sum(operands) if product.opcode == "convolution" else min(max(operands), _BLOCK // 2)
