"""How an axis passes through each primitive.

A `Passage` promises that a part of the results along an axis needs only the same part of some operands, and
the others whole. Where the operation reduces the axis, it names the reduction that joins the parts. An axis
without a passage is a dependence, and nothing may cut it. `parts.py` runs an operation on a part.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import jax
from jax import lax

from jaxshape.analysis.axes_in_bodies import Axes, Flow, flows
from jaxshape.analysis.cached import analysis
from jaxshape.analysis.sizes import is_static
from jaxshape.compat import Aval, is_array
from jaxshape.compat.loops import scan_layout
from jaxshape.ir.graph import Node
from jaxshape.ir.properties import ELEMENTWISE, REDUCTIONS, SCATTERS, has_only_threefry_keys, other_axes


class Passage(NamedTuple):
    operands: Axes  # the axis in each operand, or None for one that is needed whole
    results: Axes  # the axis in each result, or None for one that lacks it
    reduction: str | None = None  # what joins the parts: "sum", "max", "argmin", "top_k", "scan", ...


Rule: TypeAlias = Callable[[Node], Iterator[Passage]]
_RULES: dict[str, Rule] = {}
_GENERATING = ("random_bits", "random_split", "random_fold_in")


@analysis
def passages(node: Node) -> list[Passage]:
    """Every axis along which the operation can run in parts."""
    rule = _RULES.get(node.primitive.name)
    if rule is None or not _is_divisible(node):
        return []
    return [passage for passage in rule(node) if extent(node, passage) > 1]


def _is_divisible(node: Node) -> bool:
    if node.primitive.name in _GENERATING and not has_only_threefry_keys(node):
        return False
    return node.is_pure and all(is_array(x) and is_static(x.shape) for x in _avals(node))


def passage_to(value: Node, axis: int) -> Passage | None:
    """The passage through the producer of `value` that gives a part of it along `axis`."""
    index = result_index(value)
    return next((passage for passage in passages(value.producer) if passage.results[index] == axis), None)


def result_index(value: Node) -> int:
    return 0 if value.producer is value else value.index


def extent(node: Node, passage: Passage) -> int:
    """Into how many equal rows the axis divides. It is less than its length where a reshape merges axes."""
    pairs = zip(_avals(node), (*passage.operands, *passage.results), strict=True)
    return math.gcd(*(max(aval.shape[axis], 1) for aval, axis in pairs if axis is not None))


def _avals(node: Node) -> list[Aval]:
    return [*(aval for operand in node.inputs for aval in operand.avals), *node.avals]


def _passes(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def _in_place(node: Node, axes: Sequence[int], arrays: int | None = None) -> Iterator[Passage]:
    """Axes that keep their position in every result and in the first `arrays` operands."""
    count = len(node.inputs) if arrays is None else arrays
    for axis in axes:
        yield Passage((axis,) * count + (None,) * (len(node.inputs) - count), (axis,) * len(node.avals))


@_passes(*(primitive.name for primitive in ELEMENTWISE), "random_fold_in", "threefry2x32")
def _elementwise(node: Node) -> Iterator[Passage]:
    for axis, size in enumerate(node.avals[0].shape):
        operands = tuple(axis if x.shape and x.shape[axis] == size else None for x in node.inputs)
        yield Passage(operands, (axis,) * len(node.avals))


@_passes("bitcast_convert_type", "random_wrap", "random_unwrap", "random_seed", "random_split")
def _leading(node: Node) -> Iterator[Passage]:
    return _in_place(node, range(min(node.avals[0].ndim, node.inputs[0].ndim)))


@_passes("iota")
def _iota(node: Node) -> Iterator[Passage]:
    return _in_place(node, range(node.ndim))


@_passes("random_bits")
def _random_bits(node: Node) -> Iterator[Passage]:
    """Partitionable Threefry hashes the position of each element, so any part of a draw can be made alone."""
    (keys,) = node.inputs
    yield from _in_place(node, range(keys.ndim))
    with node.origin.context.manager:  # a function may choose the setting for one draw
        is_partitionable = jax.config.jax_threefry_partitionable  # type: ignore[attr-defined]
    if is_partitionable and node.params.get("num_streams", 1) == 1:
        yield from _in_place(node, range(keys.ndim, node.avals[0].ndim), arrays=0)


@_passes("broadcast_in_dim")
def _broadcast(node: Node) -> Iterator[Passage]:
    shape, targets = node.inputs[0].shape, node.broadcast_dimensions
    sources = {int(to): axis for axis, to in enumerate(targets) if shape[axis] == node.shape[to]}
    return (Passage((sources.get(axis),), (axis,)) for axis in range(node.ndim))


@_passes("transpose")
def _transpose(node: Node) -> Iterator[Passage]:
    return (Passage((int(source),), (axis,)) for axis, source in enumerate(node.permutation))


@_passes("reshape", "squeeze")
def _reshape(node: Node) -> Iterator[Passage]:
    """Two axes correspond if equally many elements are indexed by the axes in front of each."""
    shape = node.inputs[0].shape
    order = node.params.get("dimensions") if node.primitive is lax.reshape_p else None
    order = range(len(shape)) if order is None else order
    sources = {math.prod(shape[a] for a in order[:i]): a for i, a in enumerate(order) if shape[a] > 1}
    for axis in range(node.ndim):
        if (source := sources.get(math.prod(node.shape[:axis]))) is not None:
            yield Passage((int(source),), (axis,))


@_passes("stack")
def _stack(node: Node) -> Iterator[Passage]:
    for source, axis in enumerate(other_axes(node.ndim, [node.axis])):
        yield Passage((source,) * len(node.inputs), (axis,))


@_passes("unstack")
def _unstack(node: Node) -> Iterator[Passage]:
    for axis, source in enumerate(other_axes(node.inputs[0].ndim, [node.axis])):
        yield Passage((source,), (axis,) * len(node.avals))


@_passes("concatenate", "sort", "split", "cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp")
def _along_one_axis(node: Node) -> Iterator[Passage]:
    axis = node.params["dimension" if "dimension" in node.params else "axis"]
    return _in_place(node, other_axes(node.inputs[0].ndim, [axis]))


@_passes("rev")
def _rev(node: Node) -> Iterator[Passage]:
    return _in_place(node, other_axes(node.ndim, node.dimensions))


@_passes("slice", "dynamic_slice", "tile", "dynamic_update_slice")
def _unchanged_axes(node: Node) -> Iterator[Passage]:
    arrays = 2 if node.primitive is lax.dynamic_update_slice_p else 1
    shape = node.inputs[arrays - 1].shape
    return _in_place(node, [axis for axis, size in enumerate(shape) if node.shape[axis] == size], arrays)


@_passes("pad")
def _pad(node: Node) -> Iterator[Passage]:
    unpadded = [axis for axis, padding in enumerate(node.padding_config) if not any(padding)]
    return _in_place(node, unpadded, arrays=1)


@_passes("fft")
def _fft(node: Node) -> Iterator[Passage]:
    return _in_place(node, range(node.ndim - len(node.fft_lengths)))


@_passes("reduce_window_sum", "reduce_window_max", "reduce_window_min", "select_and_scatter_add")
def _window(node: Node) -> Iterator[Passage]:
    steps = ("window_dimensions", "window_strides", "base_dilation")
    for axis, padding in enumerate(node.padding):
        if not any(padding) and all(node.params[name][axis] == 1 for name in steps if name in node.params):
            yield from _in_place(node, [axis])


@_passes(*(primitive.name for primitive in REDUCTIONS))
def _reduce(node: Node) -> Iterator[Passage]:
    reduced = node.axes
    for axis, source in enumerate(other_axes(node.inputs[0].ndim, reduced)):
        yield Passage((source,), (axis,))
    for source in reduced:
        yield Passage((int(source),), (None,), node.primitive.name.removeprefix("reduce_"))


@_passes("top_k")
def _top_k(node: Node) -> Iterator[Passage]:
    yield from _in_place(node, other_axes(node.inputs[0].ndim, [node.axis]))
    yield Passage((node.axis,), (None, None), "top_k")


@_passes("dot_general")
def _dot(node: Node) -> Iterator[Passage]:
    (left_summed, right_summed), (left_batch, right_batch) = node.dimension_numbers
    left, right = node.inputs
    sources: list[Axes] = [
        *zip(left_batch, right_batch, strict=True),
        *((axis, None) for axis in other_axes(left.ndim, left_summed, left_batch)),
        *((None, axis) for axis in other_axes(right.ndim, right_summed, right_batch)),
    ]
    yield from (Passage(operands, (axis,)) for axis, operands in enumerate(sources))
    if node.dtype != bool:
        yield from (Passage(pair, (None,), "sum") for pair in zip(left_summed, right_summed, strict=True))


@_passes("conv_general_dilated")
def _convolution(node: Node) -> Iterator[Passage]:
    image, kernel, result = node.dimension_numbers
    one_batch, one_feature = (node.params[f"{kind}_group_count"] == 1 for kind in ("batch", "feature"))
    if one_batch:
        yield Passage((image[0], None), (result[0],))
    if one_batch and one_feature:
        yield Passage((None, kernel[0]), (result[1],))
    if one_feature and node.dtype != bool:
        yield Passage((image[1], kernel[1]), (None,), "sum")


@_passes("cholesky", "lu", "qr", "eigh", "svd")
def _factorization(node: Node) -> Iterator[Passage]:
    return _in_place(node, range(node.inputs[0].ndim - 2))


@_passes("triangular_solve")
def _triangular_solve(node: Node) -> Iterator[Passage]:
    yield from _in_place(node, range(node.ndim - 2))
    free = node.ndim - (1 if node.left_side else 2)
    yield Passage((None, free), (free,))


def _points_at(indices: Node, axis: int, indexed: Sequence[int]) -> bool:
    """Whether the indices choose along `axis`, in a type in which the start of a part can be subtracted."""
    return axis in indexed and indices.dtype.kind == "i" and indices.dtype.itemsize >= 4


@_passes("gather")
def _gather(node: Node) -> Iterator[Passage]:
    table, indices = node.inputs
    dims, sizes = node.dimension_numbers, node.slice_sizes
    batched = dict(zip(dims.start_indices_batching_dims, dims.operand_batching_dims, strict=True))
    for source, axis in enumerate(other_axes(node.ndim, dims.offset_dims)):
        yield Passage((batched.get(source), source), (axis,))
    windows = other_axes(table.ndim, dims.collapsed_slice_dims, dims.operand_batching_dims)
    for source, axis in zip(windows, dims.offset_dims, strict=True):
        if sizes[source] == table.shape[source] and source not in dims.start_index_map:
            yield Passage((source, None), (axis,))
    for source in dims.collapsed_slice_dims:
        if _points_at(indices, source, dims.start_index_map):
            yield Passage((source, None), (None,), "gather")


@_passes(*(primitive.name for primitive in SCATTERS))
def _scatter(node: Node) -> Iterator[Passage]:
    table, indices, updates = node.inputs
    dims = node.dimension_numbers
    batched = dict(zip(dims.scatter_indices_batching_dims, dims.operand_batching_dims, strict=True))
    for source, update in enumerate(other_axes(updates.ndim, dims.update_window_dims)):
        axis = batched.get(source)
        yield Passage((axis, source, update), (axis,), "scatter" if axis is None else None)
    windows = other_axes(table.ndim, dims.inserted_window_dims, dims.operand_batching_dims)
    for axis, update in zip(windows, dims.update_window_dims, strict=True):
        if updates.shape[update] == table.shape[axis] and axis not in dims.scatter_dims_to_operand_dims:
            yield Passage((axis, None, update), (axis,))
    if node.mode != lax.GatherScatterMode.CLIP:
        for axis in dims.inserted_window_dims:
            if _points_at(indices, axis, dims.scatter_dims_to_operand_dims):
                yield Passage((axis, None, None), (axis,))


@_passes("scan")
def _scan(node: Node) -> Iterator[Passage]:
    """Time passes through a scan if the parts run in order, each from the carry that the last one left."""
    consts, carry = scan_layout(node.params)
    xs, ys = len(node.inputs) - consts - carry, len(node.avals) - carry
    if xs or ys:
        yield Passage((None,) * (consts + carry) + (0,) * xs, (None,) * carry + (0,) * ys, "scan")
    yield from body_passages(node)


@_passes("while", "cond")
def _bodies(node: Node) -> Iterator[Passage]:
    yield from body_passages(node)


def sources_of(value: Node, axis: int, rows: int) -> Axes | None:
    """The axes of its operands from which each of a value's `rows` along `axis` follows by itself."""
    passage = passage_to(value, axis)
    is_direct = passage and not passage.reduction and extent(value.producer, passage) % max(rows, 1) == 0
    return passage.operands if passage and is_direct else None


@analysis
def body_passages(node: Node) -> dict[Passage, Flow]:
    """The axes along which every part can go through the loop or branch by itself."""
    if node.primitive.name not in ("scan", "while", "cond") or not _is_divisible(node):
        return {}
    axes = lambda found, values: tuple(found.get(place) for place in range(len(values)))
    return {Passage(axes(x.operands, node.inputs), axes(x.results, node.avals)): x for x in flows(node, sources_of)}
