"""Stacks many small carries that go through the same operations into one array."""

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
from jaxshape.rules.loops.grouping import Group, Grouping, as_rows, formulas, is_operation, is_shared, operands
from jaxshape.rules.loops.loop import LOOPS, Loop, on_loop

MIN_MEMBERS = 8
MAX_ELEMENTS = 256


def _alike_carries(loop: Loop, formula: dict[Node, int]) -> list[Group]:
    """Returns the groups of small carries that one formula updates. Those that build on others come first."""
    groups = defaultdict(list)
    for carry in loop.carries:
        if carry.size <= MAX_ELEMENTS and loop.next[carry].primitive in ELEMENTWISE:
            groups[formula[loop.next[carry]]].append(carry)
    return [tuple(groups[key]) for key in sorted(groups, reverse=True) if len(groups[key]) >= MIN_MEMBERS]


def _rows(array: Any, rows: list[int]) -> Any:
    """Returns `array[rows]`. It uses slices if the rows form a few runs, as the neighbours on a ring do."""
    runs = np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1)
    return jnp.concatenate([array[run[0] : run[-1] + 1] for run in runs]) if len(runs) <= 3 else array[np.array(rows)]


def _stacked(loop: Loop, values: list[Any], axis: int = 0) -> Any:
    if axis == 0 and (found := as_rows(tuple(value.node for value in values))):
        return _rows(loop.view(found[0]), found[1])
    if axis == 0 and all(value is values[0] for value in values):
        return lax.broadcast(values[0], [len(values)])
    return jnp.stack(values, axis)


def _vector(grouping: Grouping, group: Group, vectors: dict[Group, Any]) -> Any:
    loop = grouping.loop
    if is_operation(group):
        shape, inputs = (len(group), *group[0].shape), [vectors[x] for x in operands(group)]
        return bind(group[0], [lax.broadcast_in_dim(x, shape, range(x.ndim)) for x in inputs])
    if not is_shared(group):
        if grouping.role(group) is loop.xs:
            return loop.scanned(_stacked(loop, [loop.xs[x] for x in group], axis=1))
        if grouping.role(group) is loop.consts:
            return loop.constant(_stacked(loop, [loop.consts[x] for x in group]))
        if carries := grouping.carried_in(group):
            return _rows(vectors[carries], [carries.index(carry) for carry in group])
    return _stacked(loop, [loop.view(node) for node in group])


def _packed(grouping: Grouping) -> list[Any]:
    loop = grouping.loop
    vectors = {group: loop.carried(_stacked(loop, [loop.init[carry] for carry in group])) for group in grouping.carries}
    for group in grouping.groups:
        if group not in vectors:
            vectors[group] = _vector(grouping, group, vectors)
    for group in grouping.carries:
        loop.advance(vectors[group], vectors[tuple(loop.next[carry] for carry in group)])
    places = {x: (group, at) for group in (*grouping.operations, *grouping.carries) for at, x in enumerate(group)}
    parts = functools.cache(lambda group: jnp.unstack(vectors[group]))
    for node, (group, member) in places.items():
        loop.replace(node, parts(group)[member])

    home = lambda node: vectors[places[node][0]].node if node in places else node
    final, stacked = loop.run([*map(home, loop.used_carries)], [*map(home, loop.used_ys)])
    for values, nodes, axis in ((final, loop.used_carries, 0), (stacked, loop.used_ys, 1)):
        for group in dict.fromkeys(places[x][0] for x in nodes if x in places):
            values.update(zip(group, jnp.unstack(values[vectors[group].node], axis=axis), strict=True))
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
    if len(loop.carries) < MIN_MEMBERS or loop.is_batched or not loop.has_static_shapes:
        return None
    objection, formula = None, formulas(loop)
    for group in _alike_carries(loop, formula):
        grouping = Grouping(loop, tuple(group[member] for member in Grouping(loop, group, formula).order()), formula)
        if grouping.is_regular:
            return _packed(grouping)
        objection = f"{len(group)} carries are updated alike, but not from operands that lie side by side"
    return objection
