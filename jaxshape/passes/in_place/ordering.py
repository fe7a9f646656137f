"""Orders the reads of a carried buffer before its write, by leaving the write to the start of the next step."""

from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxshape.analysis.constants import uniform_value
from jaxshape.analysis.offsets import nearest_start
from jaxshape.ir.graph import Node
from jaxshape.ir.properties import VIEWS
from jaxshape.passes.in_place import windows
from jaxshape.passes.in_place.windows import Window, all_of, is_copied, is_write, read, write, written_carries
from jaxshape.passes.loops.loop import LOOPS, Loop, Outputs, on_loop
from jaxshape.rewrite.rule import rule


def _can_look_through(reader: Node, change: Node) -> bool:
    """Whether a read gives either all that a write wrote or none of it."""
    if reader.primitive is not lax.dynamic_slice_p or change.primitive is not lax.dynamic_update_slice_p:
        return False
    ours, theirs = Window.of(reader), Window.of(change)
    if ours.sizes != theirs.sizes:
        return False
    return all(ours.sizes[axis] == 1 or ours.starts[axis] is theirs.starts[axis] for axis in ours.axes)


def _look_through(loop: Loop, reader: Node, buffer: Any, changes: list[Node]) -> Any:
    """What a read would give after some writes that are not made yet."""
    corner = lambda starts, axis: nearest_start(loop.view(starts[axis]), buffer.shape[axis] - 1)
    ours = Window.of(reader)
    value = read(buffer, [loop.view(start) for start in ours.starts], ours.sizes)
    for change in changes:
        theirs = change.inputs[2:]
        is_hit = [corner(ours.starts, x) == corner(theirs, x) for x in ours.axes if ours.starts[x] is not theirs[x]]
        value = jnp.where(all_of(is_hit), loop.view(change.inputs[1]), value)
    return value


def _pending(change: Any, start: Any) -> list[tuple[Any, Any]]:
    """The operands of a write, each after a first value with which the write changes nothing."""
    if change.primitive is lax.dynamic_update_slice_p:
        _, update, *starts = change.inputs
        return [(lax.slice(start, [0] * start.ndim, update.shape), update), *((jnp.zeros_like(x), x) for x in starts)]
    indices, updates = windows.droppable_indices(change), change.inputs[2]
    return [(jnp.full_like(indices, -1), indices), (jnp.zeros_like(updates), updates)]


def _apply(change: Node, buffer: Any, operands: list[Any]) -> Any:
    if change.primitive is lax.dynamic_update_slice_p:
        return write(buffer, operands[0], operands[1:])
    return windows.scatter_dropping(change, buffer, *operands)


def _defer(loop: Loop, carry: Node, writes: list[Node], readers: dict[Node, list[Node]]) -> list[Any]:
    current = lagging = loop.carried(loop.init[carry])
    waiting = {}
    for change in writes:
        pairs = _pending(loop.view(change), loop.init[carry])
        waiting[change] = [loop.carried(first) for first, _ in pairs]
        for operand, (_, value) in zip(waiting[change], pairs, strict=True):
            loop.advance(operand, value)
        current = _apply(change, current, waiting[change])
    loop.replace(carry, current)
    loop.advance(lagging, current)
    for reader, changes in readers.items():
        loop.replace(reader, _look_through(loop, reader, current, changes))
    if carry not in loop.used_carries:
        return loop.rebuilt()

    parts = [lagging.node, *(operand.node for operands in waiting.values() for operand in operands)]
    final, stacked = loop.run([*(x for x in loop.used_carries if x is not carry), *parts], loop.used_ys)
    final[carry] = final[lagging.node]
    for change, operands in waiting.items():
        final[carry] = _apply(change, final[carry], [final[operand.node] for operand in operands])
    return loop.results(Outputs(final, stacked))


def _copied_carries(loop: Loop) -> dict[Node, list[Node]]:
    written = written_carries(loop) if loop.has_static_shapes and not loop.is_batched else {}
    return {carry: writes for carry, writes in written.items() if is_copied(loop, carry, writes)}


def _is_tested(loop: Loop, carry: Node) -> bool:
    return any(carry in node.inputs for node in loop.testing)


def _sift(keeps_going: Any) -> Any:
    swap = lambda b, i: (b.at[i].set(b[2 * i]).at[2 * i].set(b[i]), 2 * i)
    return lambda b: lax.while_loop(lambda c: (c[1] < len(b) // 2) & keeps_going(*c), lambda c: swap(*c), (b, 1))


@rule(
    lax.while_p,
    numerics="exact",
    gain="none",
    stage="lowering",
    platforms=["cpu"],
    fires=(_sift(lambda b, i: b[i] < b[2 * i]), "f32[2048]"),
    skips=(_sift(lambda _, i: i != 64), "f32[2048]"),
)
@on_loop
def carry_result_of_test(loop: Loop) -> Any:
    """A test that reads a copied buffer moves to the end of the step before, so that the write can wait."""
    if any(_is_tested(loop, carry) for carry in _copied_carries(loop)):
        passed = loop.carried(loop.passes({**loop.consts, **loop.init}))
        following = {x: loop.view(loop.next.get(x, x)) for x in (*loop.consts, *loop.carries)}
        loop.advance(passed, loop.passes(following))
        loop.test = passed.node
        return loop.rebuilt()


def _exchange(order: Any) -> Any:
    return lambda b, at: lax.scan(lambda b, i: (new := b.at[i].set(1), order(b, new)[i + 1]), b, at)


@rule(
    LOOPS,
    numerics="exact",
    stage="lowering",
    platforms=["cpu"],
    fires=(_exchange(lambda old, new: old), "f32[2048]", "i32[32]"),
    skips=(_exchange(lambda old, new: new), "f32[2048]", "i32[32]"),
)
@on_loop
def read_before_writing(loop: Loop) -> Any:
    """Each step makes the write of the step before, and then reads. No read is left to see an overwritten buffer."""
    objection = None
    for carry, writes in _copied_carries(loop).items():
        readers = {
            user: writes[: i + 1] for i, new in enumerate(writes) for user in loop.users[new] if user not in writes
        }
        is_handed_on = sum(node in writes for node in loop.returned) > 1
        can_wait = all(_can_look_through(reader, change) for reader in readers for change in readers[reader])
        if _is_tested(loop, carry) or is_handed_on or not can_wait:
            objection = "a carried buffer is copied at each step: it is needed both before and after its update"
        else:
            return _defer(loop, carry, writes, readers)
    return objection


def _stands_alone(loop: Loop, reader: Node) -> bool:
    """Whether XLA finds no later operation to fuse a read into, since it is carried on or goes into a product."""
    carried, pending = set(loop.next.values()), [reader]
    for node in pending:  # grows
        if node in carried or any(user.primitive is lax.dot_general_p for user in loop.users[node]):
            return True
        pending += [user for user in loop.users[node] if user.primitive in VIEWS]
    return False


def _is_exposed(loop: Loop, reader: Node) -> bool:
    """Where a write was left over from the last step, no read is trusted: XLA may merge it with a like one."""
    is_deferred = reader.inputs[0].inputs[1] in loop.init
    return _stands_alone(loop, reader) or (is_deferred and all(x.primitive is not lax.max_p for x in reader.inputs))


def _read_behind_select(reader: Any, axis: int) -> Any:
    """A read clamps its start, so both cases are the same."""
    buffer, *starts = reader.inputs
    at = lambda start: read(buffer, [*starts[:axis], start, *starts[axis + 1 :]], reader.shape)
    return jnp.where(starts[axis] < 0, at(jnp.zeros_like(starts[axis])), at(jnp.maximum(starts[axis], 0)))


def _follow(keep: Any) -> Any:
    def step(state: Any, i: Any) -> Any:
        buffer = state[0].at[i].set(state[1] / 2)
        return (buffer, keep(buffer[i + 1])), None

    return lambda buffer, at: lax.scan(step, (buffer, buffer[0]), at)[0]


@rule(
    LOOPS,
    numerics="exact",
    stage="last",
    platforms=["cpu"],
    fires=(_follow(lambda x: x), "f32[2048]", "i32[32]"),
    skips=(_follow(jnp.tanh), "f32[2048]", "i32[32]"),
)
@on_loop
def keep_write_out_of_read(loop: Loop) -> Any:
    """XLA repeats a write inside a read that stands alone, which then needs the old buffer. A select prevents that."""
    has_changed = False
    for node in loop.nodes if loop.has_static_shapes else ():
        is_read = node.primitive is lax.dynamic_slice_p and node.inputs[0].primitive is lax.dynamic_update_slice_p
        if is_read and is_write(node.inputs[0]) and node.inputs[1].dtype.kind == "i" and _is_exposed(loop, node):
            moving = [axis for axis, start in enumerate(node.inputs[1:]) if uniform_value(start) is None]
            if moving:
                loop.replace(node, _read_behind_select(loop.view(node), moving[0]))
                has_changed = True
    return loop.rebuilt() if has_changed else None
