"""The bytes that a compiled program moves between devices, read from its HLO."""

import re

from jaxshape.compat.hlo import Instruction, computations

_COLLECTIVE = re.compile(
    r"(all-reduce|all-gather|(ragged-)?all-to-all|reduce-scatter|collective-permute|collective-broadcast)(-done)?"
)
_FALLBACK = re.compile(r'op_name="[^"]*\bchecked"')
_TRIPS = re.compile(r'"known_trip_count":\{"n":"(\d+)"')
_UNKNOWN_TRIPS = 1000  # so that a transfer which moves into such a loop never looks like a saving


def transferred_bytes(hlo: str) -> int:
    """The bytes that one device receives from collectives, each counted as often as its loops run."""
    totals: dict[str, int] = {}  # of each computation

    def received(x: Instruction) -> int:
        if _COLLECTIVE.fullmatch(x.opcode):
            return x.nbytes
        is_fallback = x.opcode in ("conditional", "while") and _FALLBACK.search(x.attributes)
        if is_fallback or x.opcode in ("async-update", "async-done"):
            return 0  # a fallback does not run on ordinary data, and an asynchronous call counts at its start
        known = _TRIPS.search(x.attributes)
        trips = int(known[1]) if known else _UNKNOWN_TRIPS if x.opcode == "while" else 1
        return trips * sum(totals.get(name, 0) for name in x.callees)

    for name, found in computations(hlo).items():
        totals[name] = sum(map(received, found.values()))
    return totals["ENTRY"]
