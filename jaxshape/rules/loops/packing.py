"""Many small carries that go through the same operations become the lanes of one array."""

import functools
from collections import defaultdict
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxshape.ir.export import bind
from jaxshape.ir.graph import Node
from jaxshape.ir.properties import ELEMENTWISE
from jaxshape.rewrite.rule import rule
from jaxshape.rules.loops.lanes import Lanes, Pack, as_rows, forms, is_operation, is_shared, operands
from jaxshape.rules.loops.loop import LOOPS, Loop, on_loop

MIN_LANES = 8
MAX_LANE_ELEMENTS = 256


def _groups(loop: Loop, form: dict[Node, int]) -> list[Pack]:
    """Small carries whose next values have one form. Later forms, which build on earlier ones, come first."""
    groups = defaultdict(list)
    for carry in loop.carries:
        if carry.size <= MAX_LANE_ELEMENTS and loop.next[carry].primitive in ELEMENTWISE:
            groups[form[loop.next[carry]]].append(carry)
    return [tuple(groups[key]) for key in sorted(groups, reverse=True) if len(groups[key]) >= MIN_LANES]


def _rows(array: Any, rows: list[int]) -> Any:
    """By slices where the rows are a few runs, as those of neighbours on a ring are."""
    runs = np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1)
    return jnp.concatenate([array[run[0] : run[-1] + 1] for run in runs]) if len(runs) <= 3 else array[np.array(rows)]


def _stacked(loop: Loop, values: list[Any], axis: int = 0) -> Any:
    if axis == 0 and (found := as_rows(tuple(value.node for value in values))):
        return _rows(loop.view(found[0]), found[1])
    if axis == 0 and all(value is values[0] for value in values):
        return lax.broadcast(values[0], [len(values)])
    return jnp.stack(values, axis)


def _vector(lanes: Lanes, pack: Pack, vectors: dict[Pack, Any]) -> Any:
    loop = lanes.loop
    if is_operation(pack):
        shape = (len(pack), *pack[0].shape)
        return bind(pack[0], [lax.broadcast_in_dim(vectors[x], shape, range(vectors[x].ndim)) for x in operands(pack)])
    if not is_shared(pack):
        if lanes.role(pack) is loop.xs:
            return loop.scanned(_stacked(loop, [loop.xs[x] for x in pack], axis=1))
        if lanes.role(pack) is loop.consts:
            return loop.constant(_stacked(loop, [loop.consts[x] for x in pack]))
        if carries := lanes.carried_in(pack):
            return _rows(vectors[carries], [carries.index(carry) for carry in pack])
    return _stacked(loop, [loop.view(node) for node in pack])


def _packed(lanes: Lanes) -> list[Any]:
    loop = lanes.loop
    vectors = {pack: loop.carried(_stacked(loop, [loop.init[carry] for carry in pack])) for pack in lanes.carries}
    for pack in lanes.packs:
        if pack not in vectors:
            vectors[pack] = _vector(lanes, pack, vectors)
    for pack in lanes.carries:
        loop.advance(vectors[pack], vectors[tuple(loop.next[carry] for carry in pack)])
    places = {node: (pack, lane) for pack in (*lanes.operations, *lanes.carries) for lane, node in enumerate(pack)}
    parts = functools.cache(lambda pack: jnp.unstack(vectors[pack]))
    for node, (pack, lane) in places.items():
        loop.replace(node, parts(pack)[lane])

    home = lambda node: vectors[places[node][0]].node if node in places else node
    final, stacked = loop.run([*map(home, loop.used_carries)], [*map(home, loop.used_ys)])
    for values, nodes, axis in ((final, loop.used_carries, 0), (stacked, loop.used_ys, 1)):
        for pack in dict.fromkeys(places[x][0] for x in nodes if x in places):
            values.update(zip(pack, jnp.unstack(values[vectors[pack].node], axis=axis), strict=True))
    return loop.results(final, stacked)


def _oscillators(count: int) -> Any:
    step = lambda states, u: ([s - jnp.tanh(s * u) for s in states], None)
    return lambda x, us: lax.scan(step, list(x[:count]), us)[0]


@rule(
    LOOPS,
    family="loops",
    platforms=["cpu"],
    fires=(_oscillators(12), "f32[12, 8]", "f32[5]"),
    skips=(_oscillators(2), "f32[12, 8]", "f32[5]"),
)
@on_loop
def pack_carries(loop: Loop) -> Any:
    """Small carries that are updated alike are stacked, and one operation on the stack does the work of many."""
    if len(loop.carries) < MIN_LANES or loop.is_batched or not loop.has_static_shapes:
        return None
    objection, form = None, forms(loop)
    for group in _groups(loop, form):
        lanes = Lanes(loop, tuple(group[lane] for lane in Lanes(loop, group, form).order()), form)
        if lanes.is_regular:
            return _packed(lanes)
        objection = f"{len(group)} carries are updated alike, but not from operands that lie side by side"
    return objection
