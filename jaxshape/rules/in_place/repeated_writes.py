"""Keeps XLA from making a write a second time, inside a later read of the same buffer."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxshape.analysis.constants import uniform_value
from jaxshape.ir.graph import Node
from jaxshape.ir.properties import VIEWS
from jaxshape.rewrite.rule import rule
from jaxshape.rules.in_place.writes import is_write, read
from jaxshape.rules.loops.loop import LOOPS, Loop, on_loop


def _stands_alone(loop: Loop, reader: Node) -> bool:
    """Whether a read becomes a kernel of its own, because it is carried to the next step or goes into a product."""
    carried, pending = set(loop.next.values()), [reader]
    for node in pending:  # grows
        if node in carried or any(user.primitive is lax.dot_general_p for user in loop.users[node]):
            return True
        pending += [user for user in loop.users[node] if user.primitive in VIEWS]
    return False


def _is_exposed(loop: Loop, reader: Node) -> bool:
    """Whether XLA may repeat the write inside this read. After a delayed write, any unguarded read may be affected."""
    is_deferred = reader.inputs[0].inputs[1] in loop.init
    return _stands_alone(loop, reader) or (is_deferred and all(x.primitive is not lax.max_p for x in reader.inputs))


def _read_behind_select(reader: Any, axis: int) -> Any:
    """Returns the same read behind a select. Both cases are equal, since a read clamps its start."""
    buffer, *starts = reader.inputs
    at = lambda start: read(buffer, [*starts[:axis], start, *starts[axis + 1 :]], reader.shape)
    return jnp.where(starts[axis] < 0, at(np.zeros((), starts[axis].dtype)), at(jnp.maximum(starts[axis], 0)))


def _follow(keep: Any) -> Any:
    def step(state: Any, i: Any) -> Any:
        buffer = state[0].at[i].set(state[1] / 2)
        return (buffer, keep(buffer[i + 1])), None

    return lambda buffer, at: lax.scan(step, (buffer, buffer[0]), at)[0]


@rule(
    LOOPS,
    family="in_place",
    numerics="exact",
    platforms=["cpu"],
    fires=(_follow(lambda x: x), "f32[2048]", "i32[32]"),
    skips=(_follow(jnp.tanh), "f32[2048]", "i32[32]"),
)
@on_loop
def keep_write_out_of_read(loop: Loop) -> Any:
    """A read that follows a write goes behind a select. XLA would repeat the write in it, and copy the buffer."""
    has_changed = False
    for node in loop.nodes if loop.has_static_shapes else ():
        is_read = node.primitive is lax.dynamic_slice_p and node.inputs[0].primitive is lax.dynamic_update_slice_p
        if is_read and is_write(node.inputs[0]) and node.inputs[1].dtype.kind == "i" and _is_exposed(loop, node):
            moving = [axis for axis, start in enumerate(node.inputs[1:]) if uniform_value(start) is None]
            if moving:
                loop.replace(node, _read_behind_select(loop.view(node), moving[0]))
                has_changed = True
    return loop.rebuilt() if has_changed else None
