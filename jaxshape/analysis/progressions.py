"""Integer arrays that count: `start + steps[0] * i + steps[1] * j + ...` at the position `(i, j, ...)`."""

from typing import NamedTuple

import numpy as np
from jax import lax

from jaxshape import compat
from jaxshape.analysis.cached import analysis
from jaxshape.analysis.constants import uniform_value
from jaxshape.analysis.sizes import Shape, Size, is_static, known_at_most, known_equal, known_less
from jaxshape.analysis.views import kept_axes
from jaxshape.ir.graph import Node, constant_p
from jaxshape.ir.indexing import Window, indexing


class Progression(NamedTuple):
    start: int
    steps: tuple[int, ...]  # 0 along an axis of size 1

    @property
    def axis(self) -> int | None:
        """The one axis along which it changes, if there is just one."""
        moving = [axis for axis, step in enumerate(self.steps) if step]
        return moving[0] if len(moving) == 1 else None

    def bounds(self, shape: Shape) -> tuple[int, int]:
        reach = [(step, step * (size - 1)) for step, size in zip(self.steps, shape, strict=True)]
        down, up = (sum(x for step, x in reach if sign * step > 0) for sign in (-1, 1))
        return self.start + down, self.start + up


@analysis
def progression(node: Node) -> Progression | None:
    """The start and steps of an integer array that counts evenly and does not overflow. None for any other."""
    if not compat.is_array(node.aval) or getattr(node.dtype, "kind", "") not in ("i", "u"):
        return None
    if (found := _find(node)) is None:
        return None
    steps = tuple(0 if known_equal(size, 1) else step for step, size in zip(found.steps, node.shape, strict=True))
    found, limits = Progression(found.start, steps), np.iinfo(node.dtype)
    low, high = found.bounds(node.shape)
    if is_static((low, high)):
        return found if limits.min <= low and high <= limits.max else None
    return found if node.dtype.itemsize >= 4 and known_at_most(0, low) else None


def run_of(indices: Node, column: int, length: Size) -> tuple[int, int, int | None] | None:
    """The start, stride and axis of a column of indices that rises evenly and stays within `length`."""
    if indices.primitive is lax.concatenate_p and all(x.shape == (*indices.shape[:-1], 1) for x in indices.inputs):
        indices, column = indices.inputs[column], 0
    if (whole := progression(indices)) is None:
        return None
    counted = Progression(whole.start + column * whole.steps[-1], whole.steps[:-1])
    low, high = counted.bounds(indices.shape[:-1])
    if low != counted.start or not (known_at_most(0, low) and known_less(high, length)):
        return None
    if not any(counted.steps):
        return counted.start, 1, None
    axis = counted.axis
    return None if axis is None else (counted.start, counted.steps[axis], axis)


def _find(node: Node) -> Progression | None:
    primitive, flat = node.primitive, (0,) * node.ndim
    if (value := uniform_value(node)) is not None:
        return Progression(int(value), flat)
    if primitive is lax.iota_p:
        return Progression(0, tuple(int(axis == node.dimension) for axis in range(node.ndim)))
    if primitive is constant_p and node.size > 1 and node.size == max(node.shape):
        values = np.asarray(node.value).astype(np.int64).ravel()
        gaps = np.diff(values)
        return Progression(int(values[0]), (int(gaps[0]),) * node.ndim) if np.all(gaps == gaps[0]) else None
    if primitive is lax.select_n_p:
        return progression(node.inputs[1]) if _is_never_negative_test(node.inputs[0]) else None
    if (places := kept_axes(node)) is not None and (whole := progression(node.inputs[0])):
        moved = {place: whole.steps[axis] for axis, place in places.items()}
        return Progression(whole.start, tuple(moved.get(axis, 0) for axis in range(node.ndim)))
    if primitive in (lax.rev_p, lax.slice_p):
        whole = progression(node.inputs[0])
        return _windowed(node, whole) if whole and is_static((*node.shape, *node.inputs[0].shape)) else None
    if primitive is lax.neg_p and (whole := progression(node.inputs[0])):
        return Progression(-whole.start, tuple(-step for step in whole.steps))
    if primitive is lax.convert_element_type_p:
        return progression(node.inputs[0])
    if primitive not in (lax.add_p, lax.sub_p, lax.mul_p):
        return None
    operands = [found for found in map(progression, node.inputs) if found]
    if len(operands) < len(node.inputs):
        return None
    a, b = (np.array([x.start, *(x.steps or flat)], object) for x in operands)
    if primitive is lax.mul_p and a[1:].any() and b[1:].any():
        return None
    scaled = a * b[0] if a[1:].any() else b * a[0]
    start, *rest = a + b if primitive is lax.add_p else a - b if primitive is lax.sub_p else scaled
    return Progression(start, tuple(rest))


def _windowed(node: Node, whole: Progression) -> Progression | None:
    """The progression of a slice or a reversal of `whole`."""
    windows = [(index.windows and index.windows[0]) or Window() for index in indexing(node).indices]
    start = whole.start + sum(step * x.offset for step, x in zip(whole.steps, windows, strict=True))
    steps = tuple(step * int(x.stride) for step, x in zip(whole.steps, windows, strict=True))
    return Progression(int(start), steps) if is_static(start) else None


def _is_never_negative_test(test: Node) -> bool:
    """Whether it is `index < 0` for an index that is never negative. `jax.numpy` adds that test to all indexing."""
    if test.primitive is constant_p:  # for NumPy indices, the test is made while tracing
        return not np.asarray(test.value).any()
    if test.primitive is not lax.lt_p or uniform_value(test.inputs[1]) != 0:
        return False
    index = progression(test.inputs[0])
    return index is not None and known_at_most(0, index.bounds(test.inputs[0].shape)[0])
