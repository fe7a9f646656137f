"""Stores the steps of a chain of stencils, which XLA would otherwise compute many times over."""

import enum

import jax.numpy as jnp
from jax import Array, lax

from jaxshape.backends.cpu.lowering import is_local_and_sized
from jaxshape.backends.crossovers import crossovers_for, is_stored_join
from jaxshape.backends.kernels.windows import stored
from jaxshape.ir.graph import Graph, Node
from jaxshape.ir.properties import ELEMENTWISE, VIEWS
from jaxshape.rewrite.context import Context
from jaxshape.rewrite.editor import Editor
from jaxshape.rewrite.rule import graph_rule

_MIN_STEPS = 4  # a shorter chain is as fast when it is fused
_FUSED = ELEMENTWISE | VIEWS | {lax.concatenate_p}


class _Joins(enum.IntEnum):
    """Whether there are concatenations between a value and the stencil step before it, and whether XLA stores one."""

    NONE = 0
    FUSED = 1
    STORED = 2  # which ends the chain


def _diffuse(u: Array, steps: int) -> Array:
    for _ in range(steps):
        u = (jnp.roll(u, 1) + jnp.roll(u, -1)) / 2
    return u


@graph_rule(
    family="layout",
    numerics="exact",
    platforms=["cpu"],
    fires=(lambda u: _diffuse(u, 6), "f32[1024]"),
    skips=(lambda u: _diffuse(u, 2), "f32[1024]"),
)
def store_stencil_steps(graph: Graph, context: Context) -> Graph | None:
    """Writes each step of a long chain of rolls to memory.

    XLA would fuse the chain, and compute each step again for each neighbour.
    """
    if lax.concatenate_p not in graph.primitives:
        return None
    smallest = crossovers_for(context.model.platform)["stencil_min_size"]
    steps = {x for x in _fused_steps(graph) if is_local_and_sized(x, context) and x.size >= smallest}
    if not steps:
        return None
    for node in filter(steps.__contains__, graph.nodes):
        context.record(node.origin, detail="the step is stored")
    return Editor(graph, context).replaced(steps, lambda _, value: stored(value))


def _fused_steps(graph: Graph) -> list[Node]:
    """Returns the values that are made from shifted copies and are shifted again, in chains that are long enough."""
    joins: dict[Node, _Joins] = {}
    chains: dict[Node, tuple[Node | None, int]] = {}  # the last step behind each value, and how many there are
    earlier: dict[Node, Node | None] = {}
    found: dict[Node, None] = {}
    for node in graph.nodes:
        if node.primitive not in _FUSED:
            continue
        join = max((joins.get(x, _Joins.NONE) for x in node.inputs), default=_Joins.NONE)
        last, length = max((chains.get(x, (None, 0)) for x in node.inputs), key=lambda chain: chain[1])
        if node.primitive is lax.concatenate_p:
            join = max(join, _Joins.STORED if is_stored_join(node) else _Joins.FUSED)
        elif node.primitive in ELEMENTWISE and sum(x.primitive is lax.slice_p for x in graph.users[node]) > 1:
            earlier[node] = last
            last, length = (node, length + 1) if join is _Joins.FUSED else (None, 0)
            join, step = _Joins.NONE, last
            while length >= _MIN_STEPS - 1 and step is not None and step not in found:
                found[step], step = None, earlier[step]
        joins[node], chains[node] = join, (last, length)
    return list(found)
