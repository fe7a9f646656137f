"""The memory that XLA's compiled form of a jaxpr takes, with what its library kernels allocate unseen."""

import math
import re
from typing import NamedTuple

import jax
from jax._src import core

from jaxshape.ir.compat import ClosedJaxpr

_jit = jax.jit  # `jaxshape run` puts `optimize` in its place

_COMPUTATION = re.compile(r"^%(\S+) \(.*\{\n((?:  .*\n)*)\}", re.MULTILINE)
_LIBRARY_CALL = re.compile(r"kind=kCustom, calls=%([\w.-]+)")
_INSTRUCTION = re.compile(r"^  (ROOT )?%(\S+) = [a-z]+(\d*)\w*\[([\d,]*)\]\S* ([\w-]+)\(([^)]*)\)", re.MULTILINE)
_PRODUCTS = ("dot", "convolution")
_BLOCK = 8 * 2**20  # the library packs or reduces a larger operand a block at a time


class Instruction(NamedTuple):
    is_root: bool
    nbytes: int
    opcode: str
    operands: list[str]


def compiled_peak(jaxpr: ClosedJaxpr) -> int | None:
    """Bytes beyond the arguments on the default device. None where the backend does not tell."""
    arguments = [jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in jaxpr.in_avals]
    with core.eval_context():
        compiled = _jit(core.jaxpr_as_fun(jaxpr)).lower(*arguments).compile()
    if (sizes := compiled.memory_analysis()) is None:
        return None
    hidden = _library_bytes(compiled.as_text() or "") if jax.default_backend() == "cpu" else 0
    return sizes.temp_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes + hidden


def _library_bytes(hlo: str) -> int:
    """On CPU, XLA hands whole regions to a library, whose buffers are in no analysis."""
    called = set(_LIBRARY_CALL.findall(hlo))
    sizes = sorted(_region_bytes(text) for name, text in _COMPUTATION.findall(hlo) if name in called)
    return sum(sizes[-1:]) + min(sum(sizes[-2:-1]), _BLOCK)  # two may run at once


def _region_bytes(text: str) -> int:
    """The library stores the operands and results of products, and fuses the rest."""
    found = {
        name: Instruction(
            bool(root),
            math.prod(map(int, filter(None, shape.split(",")))) * max(int(bits or 8) // 8, 1),
            opcode,
            re.findall(r"%([\w.-]+)", operands),
        )
        for root, name, bits, shape, opcode, operands in _INSTRUCTION.findall(text)
    }
    products = {name: x for name, x in found.items() if x.opcode in _PRODUCTS}
    stored = {*products, *(name for x in products.values() for name in x.operands)}
    stored |= {name for name, x in found.items() if x.opcode == "reduce"}
    inner = sum(x.nbytes for name, x in found.items() if name in stored and x.opcode != "parameter" and not x.is_root)
    reduced = {x.operands[0] for x in found.values() if x.opcode == "reduce"} - stored
    inner += min(sum(found[name].nbytes for name in reduced if found[name].opcode != "parameter"), _BLOCK)
    return inner + max((_packed_bytes(x, found) for x in products.values()), default=0)


def _packed_bytes(product: Instruction, found: dict[str, Instruction]) -> int:
    left, right = (found[name].nbytes for name in product.operands)
    return left + right if product.opcode == "convolution" else min(right, _BLOCK)
