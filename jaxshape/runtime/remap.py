"""Regrouping the shards of arrays into other arrays, without moving data."""

import itertools
import math
import operator
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jaxshape.ir.compat_arrays import release

Entry = tuple[int, range, int, range]


def remap(
    arrays: Sequence[jax.Array],
    outputs: Sequence[jax.ShapeDtypeStruct],
    mapping: Sequence[Entry],
    semantics: Literal["reuse", "donate"],
) -> list[jax.Array]:
    """Regroups the shards of `arrays` into arrays like `outputs`, without a copy.

    Args:
      arrays: the inputs.
      outputs: the shape, dtype and sharding of each result.
      mapping: entries `(input, input_shards, output, output_shards)`: two indices, each with a
        `range` of shards in mesh order. Each input shard is used at most once, and each output
        shard is filled exactly once, by a shard of its dtype and shape on its device.
      semantics: `"reuse"` leaves the one input usable, and the results are views of it.
        `"donate"` consumes the inputs.

    Raises:
      ValueError: names the shard at fault. No input has been consumed.
    """
    if semantics not in ("reuse", "donate"):
        raise ValueError(f'semantics must be "reuse" or "donate", not {semantics!r}')
    _check_arrays(arrays)
    if semantics == "reuse" and len(arrays) > 1:
        raise ValueError(f'"reuse" takes one input, not {len(arrays)}: several inputs need "donate"')
    inputs = [_shards("input", index, array) for index, array in enumerate(arrays)]
    targets = [_shards("output", index, output) for index, output in enumerate(outputs)]
    sources = _sources(inputs, targets, mapping)
    for shards in targets:
        _check_filling(shards, sources)

    buffers = [{shard.device: shard.data for shard in array.addressable_shards} for array in arrays]
    results: list[jax.Array] = [
        jax.make_array_from_single_device_arrays(
            output.shape, output.sharding, [buffers[sources[shard].array][shard.device] for shard in shards]
        )
        for output, shards in zip(outputs, targets, strict=True)
    ]
    if semantics == "donate":
        for array in arrays:
            release(array)
    return results


def split_shards(
    x: jax.Array, axis_name: str, sections: int | Sequence[int], donate: bool = False
) -> list[jax.Array]:
    """Splits the mesh of `x` along `axis_name`, and gives the part of `x` that lies on each piece.

    As in `numpy.split`, `sections` is a number of equal pieces, or the positions at which to cut.
    The parts are views of `x`, unless `donate` consumes it.
    """
    _check_arrays([x])
    mesh, axis = _mesh_axis(x, axis_name)
    spans = list(itertools.pairwise(_cuts(sections, axis_name, mesh.devices.shape[axis])))
    outputs = [_laid_on(mesh.devices.take(range(*span), axis), x) for span in spans]
    mapping = [
        (0, whole, index, part)
        for index, span in enumerate(spans)
        for whole, part in _slab(mesh.devices.shape, axis, *span)
    ]
    return remap([x], outputs, mapping, "donate" if donate else "reuse")


def merge_shards(xs: Sequence[jax.Array], axis_name: str) -> jax.Array:
    """Joins the meshes of `xs` along `axis_name` and gives one array on them. Consumes `xs`."""
    _check_arrays(xs)
    if not xs:
        raise ValueError("merge_shards needs at least one array")
    meshes, axes = zip(*(_mesh_axis(x, axis_name) for x in xs), strict=True)
    for index, x in enumerate(xs):
        if (found := _arrangement(x, axis_name)) != (expected := _arrangement(xs[0], axis_name)):
            raise ValueError(f"cannot merge: input {index} has {found}, but input 0 has {expected}")
    axis = axes[0]
    devices = np.concatenate([mesh.devices for mesh in meshes], axis)
    [(device, count)] = Counter(devices.flat).most_common(1)
    if count > 1:
        raise ValueError(f"cannot merge: {count} inputs have a shard on device {device}")
    cuts = itertools.accumulate((mesh.devices.shape[axis] for mesh in meshes), initial=0)
    mapping = [
        (index, part, 0, whole)
        for index, span in enumerate(itertools.pairwise(cuts))
        for whole, part in _slab(devices.shape, axis, *span)
    ]
    return remap(xs, [_laid_on(devices, xs[0])], mapping, "donate")[0]


class _Shard(NamedTuple):
    side: str
    array: int
    position: int
    device: Any
    kind: str  # all that two shards must have in common, the device aside
    window: tuple[tuple[int, int, int], ...]  # the part of its array that it holds

    def __str__(self) -> str:
        return f"shard {self.position} of {self.side} {self.array}"


def _check_arrays(arrays: Sequence[jax.Array]) -> None:
    if not isinstance(arrays, Sequence):
        raise TypeError(f"expected a list of arrays, not {type(arrays).__name__}")
    places: dict[int, int] = {}
    for index, array in enumerate(arrays):
        if isinstance(array, jax.core.Tracer):
            raise TypeError(f"input {index} is being traced: shards can only be regrouped outside of jit")
        if not isinstance(array, jax.Array):
            raise TypeError(f"input {index} is a {type(array).__name__}: make it a jax.Array with device_put")
        if array.is_deleted():
            raise ValueError(f"input {index} has been deleted or donated")
        if (first := places.setdefault(id(array), index)) != index:
            raise ValueError(f"inputs {first} and {index} are one array, whose shards would be used twice")


def _shards(side: str, index: int, array: Any) -> list[_Shard]:
    """The shards of an array or of a `ShapeDtypeStruct`, in mesh order."""
    sharding = getattr(array, "sharding", None)
    if sharding is None or not isinstance(getattr(sharding, "mesh", None), Mesh | None):
        raise ValueError(f"{side} {index} needs a sharding over real devices, but has {sharding}")
    if not sharding.is_fully_addressable:
        raise ValueError(f"{side} {index} has shards in other processes, which remap does not support")
    kind = f"{array.dtype}{list(sharding.shard_shape(array.shape))} in {sharding.memory_kind} memory"
    return [
        _Shard(side, index, position, device, kind, tuple(map(slice.indices, window, array.shape)))
        for position, (device, window) in enumerate(sharding.devices_indices_map(array.shape).items())
    ]


def _sources(
    inputs: list[list[_Shard]], outputs: list[list[_Shard]], mapping: Sequence[Entry]
) -> dict[_Shard, _Shard]:
    """For each output shard that the mapping names, the input shard that fills it."""
    sources: dict[_Shard, _Shard] = {}
    used: set[_Shard] = set()
    for entry in mapping:
        if not isinstance(entry, Sequence) or len(entry) != 4:
            raise ValueError(f"a mapping entry is (input, input_shards, output, output_shards), not {entry}")
        taken, filled = _select("input", inputs, *entry[:2]), _select("output", outputs, *entry[2:])
        if len(taken) != len(filled):
            raise ValueError(f"{entry} maps {len(taken)} input shards to {len(filled)} output shards")
        for source, target in zip(taken, filled, strict=True):
            if source in used:
                raise ValueError(f"{source} is used twice")
            if target in sources:
                raise ValueError(f"{target} is filled twice")
            used.add(source)
            sources[target] = source
    return sources


def _select(side: str, arrays: list[list[_Shard]], index: int, positions: range) -> list[_Shard]:
    if index not in range(len(arrays)):
        raise ValueError(f"the mapping names {side} {index!r}, but the number of {side}s is {len(arrays)}")
    if not isinstance(positions, range):
        raise TypeError(f"the shards of {side} {index} must be given as a range, not as {positions!r}")
    shards = arrays[index]
    for position in positions:
        if not 0 <= position < len(shards):
            raise ValueError(
                f"shard {position} of {side} {index} does not exist: it has {len(shards)} shards"
            )
    return [shards[position] for position in positions]


def _check_filling(output: list[_Shard], sources: dict[_Shard, _Shard]) -> None:
    replicas: dict[object, _Shard] = {}
    for target in output:
        if (source := sources.get(target)) is None:
            raise ValueError(f"{target} is not filled")
        if source.kind != target.kind:
            raise ValueError(f"{source} is {source.kind}, but {target} is {target.kind}")
        if source.device != target.device:
            raise ValueError(f"{source} is on device {source.device}, but {target} is on {target.device}")
        twin = replicas.setdefault((target.window, source.array), target)
        if sources[twin].window != source.window:
            raise ValueError(
                f"{twin} and {target} are replicas, but {sources[twin]} and {source} hold different parts"
            )


def _mesh_axis(x: jax.Array, axis_name: str) -> tuple[Mesh, int]:
    if not isinstance(x.sharding, NamedSharding):
        raise ValueError(f"a mesh axis needs an array with a NamedSharding, not with {x.sharding}")
    mesh = x.sharding.mesh
    assert isinstance(mesh, Mesh)  # the array is not traced
    if axis_name not in mesh.axis_names:
        raise ValueError(f"the mesh has no axis {axis_name!r}: its axes are {mesh.axis_names}")
    return mesh, mesh.axis_names.index(axis_name)


def _cuts(sections: int | Sequence[int], axis_name: str, size: int) -> list[int]:
    """The bounds of the pieces, both ends included."""
    if np.ndim(sections) == 0:
        count = operator.index(sections)  # type: ignore[arg-type]
        if count < 1 or size % count:
            raise ValueError(f"axis {axis_name!r} of size {size} does not split into {count} equal sections")
        return list(range(0, size + 1, size // count))
    cuts = [0, *map(operator.index, sections), size]  # type: ignore[arg-type]
    if any(start >= stop for start, stop in itertools.pairwise(cuts)):
        raise ValueError(f"cuts in axis {axis_name!r} must rise, between 1 and {size - 1}: got {cuts[1:-1]}")
    return cuts


def _slab(shape: tuple[int, ...], axis: int, start: int, stop: int) -> Iterator[tuple[range, range]]:
    """The runs of shards from `start` to `stop` along a mesh axis: in the whole mesh, and in the slab."""
    inner = math.prod(shape[axis + 1 :])
    length = (stop - start) * inner
    for outer in range(math.prod(shape[:axis])):
        first = (outer * shape[axis] + start) * inner
        yield range(first, first + length), range(outer * length, (outer + 1) * length)


def _axes_of_dimensions(x: Any) -> list[tuple[str, ...]]:
    """For each dimension of `x`, the mesh axes over which it is sharded."""
    spec = [*x.sharding.spec, *[None] * x.ndim][: x.ndim]
    return [() if axes is None else axes if isinstance(axes, tuple) else (axes,) for axes in spec]


def _arrangement(x: Any, axis_name: str) -> str:
    """What arrays must have in common to be merged along `axis_name`."""
    sizes = x.sharding.mesh.shape.items()
    mesh = ", ".join(name if name == axis_name else f"{name}={size}" for name, size in sizes)
    return f"dimensions sharded over {_axes_of_dimensions(x)} of a mesh ({mesh})"


def _laid_on(devices: np.ndarray, x: Any) -> jax.ShapeDtypeStruct:
    """The array that has shards like those of `x`, on another block of devices."""
    old = x.sharding
    mesh = Mesh(devices, old.mesh.axis_names, axis_types=old.mesh.axis_types)
    counts = [math.prod(mesh.shape[name] for name in axes) for axes in _axes_of_dimensions(x)]
    shape = tuple(map(operator.mul, old.shard_shape(x.shape), counts))
    sharding = NamedSharding(mesh, old.spec, memory_kind=old.memory_kind)
    return jax.ShapeDtypeStruct(shape, x.dtype, sharding=sharding)
