"""A graph as boxes and arrows, laid out by Graphviz. A large one is folded until it can be read."""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import pygraphviz

from jaxshape.tools.report.html.listing import Line, clipped, short, type_of

_MOST_BOXES = 40
_STRETCHES = 12  # the boxes of a graph whose changes alone are too many to draw
_LETTER, _HEIGHT, _INCH = 6.4, 34, 72  # in pixels


class Box(NamedTuple):
    """A labelled box of the diagram. `x` and `y` are its centre."""

    x: float
    y: float
    width: float
    label: tuple[str, str]
    classes: str


class Diagram(NamedTuple):
    """A graph as it is drawn, in pixels."""

    width: float
    height: float
    boxes: list[Box]
    arrows: list[str]  # SVG paths


def diagram(lines: Sequence[Line]) -> Diagram:
    """The boxes and edges of a listing's data flow.

    Graphviz gets only sizes, so it needs no fonts and never reads a user's name.
    """
    groups = _fold(lines)
    labels = [_label(group) for group in groups]
    widths = [max(map(len, label)) * _LETTER + 14 for label in labels]
    graph = pygraphviz.AGraph(directed=True, rankdir="BT", ranksep=0.25, nodesep=0.17)  # its y runs upwards
    for index, width in enumerate(widths):
        graph.add_node(index, label="", shape="box", fixedsize=True, width=width / _INCH, height=_HEIGHT / _INCH)
    graph.add_edges_from(_edges(groups), dir="none")
    graph.layout("dot")
    boxes = []
    for index, (group, label, width) in enumerate(zip(groups, labels, widths, strict=True)):
        x, y = map(float, graph.get_node(index).attr["pos"].split(","))
        kinds = {"changed": any(line.changed for line in group), "input": group[0].is_input, "folded": len(group) > 1}
        boxes.append(Box(x, y, width, label, " ".join(kind for kind, applies in kinds.items() if applies)))
    arrows = ["M" + edge.attr["pos"].replace(" ", "C", 1) for edge in graph.edges()]
    *_, width, height = map(float, (graph.graph_attr["bb"] or "0,0").split(","))
    return Diagram(width, height, boxes, arrows)


def _edges(groups: Sequence[Sequence[Line]]) -> list[tuple[int, int]]:
    """Returns the pairs of boxes between which data flows.

    If folding has left many, each that a longer path implies is left out.
    """
    holder = {name: index for index, group in enumerate(groups) for line in group for name in line.results}
    reads = [{holder.get(x, index) for line in group for x in line.operands} for index, group in enumerate(groups)]
    reads = [{source for source in sources if source < index} for index, sources in enumerate(reads)]
    if sum(map(len, reads)) > 1.5 * len(groups) and any(len(group) > 1 for group in groups):
        earlier: list[set[int]] = []  # all that each box depends on
        for sources in reads:
            implied = set[int]().union(*(earlier[source] for source in sources))
            earlier.append(sources | implied)
            sources -= implied
    return sorted((source, index) for index, sources in enumerate(reads) for source in sources)


def _fold(lines: Sequence[Line]) -> list[list[Line]]:
    """The lines of each box, grouped so that the boxes are few.

    Only neighbours share a box, so the boxes form no cycle.
    """
    runs = [list(run) for _, run in itertools.groupby(lines, lambda line: (line.changed, line.is_input))]
    changes_apart = [box for run in runs for box in ([[line] for line in run] if run[0].changed else [run])]
    for boxes in ([[line] for line in lines], changes_apart, runs):
        if len(boxes) <= _MOST_BOXES:
            return boxes
    inputs, rest = ([line for line in lines if line.is_input == wanted] for wanted in (True, False))
    size = -(-len(rest) // _STRETCHES)
    return [box for box in (inputs, *(rest[i : i + size] for i in range(0, len(rest), size))) if box]


def _label(group: Sequence[Line]) -> tuple[str, str]:
    first = group[0]
    if len(group) == 1:
        title = first.results[0] if first.is_input else " in ".join((first.node.operation[0].name, *first.inside[-1:]))
        return clipped(title, 32), clipped(type_of(first.node), 26)
    if first.is_input:
        return f"{len(group)} arguments", clipped(", ".join(line.results[0] for line in group), 26)
    changed = [line for line in group if line.changed]
    places = Counter(short(line.node.origin.source) for line in changed or group)
    where = ", ".join(place for place, _ in places.most_common(2))
    return f"{len(group)} operations, {len(changed) or 'none'} changed", clipped(where, 44)
