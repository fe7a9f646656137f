"""The bytes that a compiled program moves between devices, read from its HLO."""

import functools
import re

from jaxshape.compat.hlo import array_bytes, computations

_COLLECTIVE = re.compile(
    r" = (.*?) (?:all-reduce|all-gather|(?:ragged-)?all-to-all|reduce-scatter|collective-permute|collective-broadcast)"
    r"(?:-done)?\("
)
_ARRAY = re.compile(r"\b[a-z]+(\d*)\w*\[([\d,]*)\]")
_CALLEES = re.compile(
    r"\b(?:body|condition|calls|to_apply|true_computation|false_computation|branch_computations)="
    r"(%[\w.-]+|\{[^}]*\})"
)
_FALLBACK = re.compile(r' (?:conditional|while)\(.*op_name="[^"]*\bchecked"')
_TRIPS = re.compile(r'"known_trip_count":\{"n":"(\d+)"')
_UNKNOWN_TRIPS = 1000  # so that a transfer which moves into such a loop never looks like a saving


def transferred_bytes(hlo: str) -> int:
    """The bytes that one device receives from collectives, each counted as often as its loops run."""
    found = computations(hlo)
    lines = {name: text.splitlines() for _, name, text in found}

    @functools.cache
    def in_computation(name: str) -> int:
        return sum(map(in_instruction, lines[name]))

    def in_instruction(line: str) -> int:
        if collective := _COLLECTIVE.search(line):
            return sum(array_bytes(*array) for array in _ARRAY.findall(collective[1]))
        if re.search(r" async-(?:update|done)\(", line):
            return 0  # counted at its start
        if _FALLBACK.search(line):
            return 0  # it does not run on ordinary data
        callees = re.findall(r"%([\w.-]+)", " ".join(_CALLEES.findall(line)))
        known = _TRIPS.search(line)
        trips = int(known[1]) if known else _UNKNOWN_TRIPS if " while(" in line else 1
        return trips * sum(map(in_computation, callees))

    (entry,) = (name for is_entry, name, _ in found if is_entry)
    return in_computation(entry)
