"""Reads what XLA has compiled."""

import math
import re
from typing import Any, NamedTuple

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) \(.*\{\n((?:  .*\n)*)\}", re.MULTILINE)
_INSTRUCTION = re.compile(r"^  (ROOT )?%(\S+) = (\(.*?\)|\S+) ([\w-]+)\(([^)]*)\)(.*)", re.MULTILINE)
_ARRAY = re.compile(r"([a-z]+)(\d*)\w*\[([\d,]*)\]")


class Array(NamedTuple):
    """The type of an array."""

    shape: tuple[int, ...]
    itemsize: int
    is_integer: bool

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize


class Instruction(NamedTuple):
    is_root: bool
    arrays: list[Array]  # its result, or those in a tuple
    opcode: str
    operands: list[str]
    attributes: str

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in self.arrays)

    def numbers(self, attribute: str) -> tuple[int, ...]:
        """The numbers in an attribute such as `dimensions={0,1}`, or none if it is absent."""
        found = re.search(rf" {attribute}=\{{([\d,]*)\}}", self.attributes)
        return _numbers(found[1]) if found else ()


def computations(hlo: str) -> list[tuple[str, str, str]]:
    """For each computation of a module: "ENTRY" or nothing, its name, and the text of its instructions."""
    return _COMPUTATION.findall(hlo)


def instructions(text: str) -> dict[str, Instruction]:
    """The instructions of one computation by name, each after its operands."""
    return {
        name: Instruction(
            bool(root),
            [_array(bits, shape, kind in ("s", "u")) for kind, bits, shape in _ARRAY.findall(result)],
            opcode,
            re.findall(r"%([\w.-]+)", operands),
            attributes,
        )
        for root, name, result, opcode, operands, attributes in _INSTRUCTION.findall(text)
    }


def array_bytes(bits: str, shape: str) -> int:
    """The size of an array such as `f32[3,4]`, from its "32" and its "3,4"."""
    return _array(bits, shape, is_integer=False).nbytes


def _array(bits: str, shape: str, is_integer: bool) -> Array:
    return Array(_numbers(shape), max(int(bits or 8) // 8, 1), is_integer)


def _numbers(text: str) -> tuple[int, ...]:
    return tuple(map(int, filter(None, text.split(","))))


def assigned_bytes(compiled: Any) -> int | None:
    """The buffers beyond the arguments that XLA assigns on one device, where the backend tells."""
    if (sizes := compiled.memory_analysis()) is None:
        return None
    return sizes.temp_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
