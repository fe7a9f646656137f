"""How a program lies on several devices, and what XLA makes of it there."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import jit
from jax.extend.core import jaxpr_as_fun
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxshape import compat
from jaxshape.compat import ClosedJaxpr, private
from jaxshape.compat.jaxprs import with_types_of


class Placement(NamedTuple):
    """A `NamedSharding` without the devices."""

    mesh: tuple[tuple[str, int], ...]
    axes: tuple[tuple[str, ...], ...]  # for each axis of the array, the mesh axes that split it


class Layout(NamedTuple):
    """Where a program's arguments and results are. None leaves one to XLA."""

    arguments: tuple[Placement | None, ...]
    results: tuple[Placement | None, ...]


class Machine(NamedTuple):
    """What a program is being lowered for."""

    platforms: tuple[str, ...]
    devices: int = 1  # over which XLA may partition it by itself
    layout: Layout | None = None  # on several devices, if it is known

    @property
    def is_here(self) -> bool:
        """Whether this process has its devices."""
        return self.platforms == default_machine().platforms and self.devices <= jax.device_count()


def default_machine() -> Machine:
    platform = jax.default_backend()
    if platform == "gpu":
        platform = "rocm" if "rocm" in jax.devices()[0].client.platform_version.lower() else "cuda"
    return Machine((platform,))


def device_count(axis_context: Any) -> int:
    """Over how many devices XLA may partition what is being lowered. A `shard_map` takes its axes away."""
    if hasattr(axis_context, "manual_axes"):
        return math.prod(size for name, size in axis_context.mesh.shape.items() if name not in axis_context.manual_axes)
    return getattr(axis_context, "num_devices", 1)


def layout_in_module(operands: Sequence[Any], results: Sequence[compat.Aval]) -> Layout | None:
    """The layout of the call that is being lowered, or None unless that call is the whole program."""
    block = ir.InsertionPoint.current.block
    function = block.owner
    if function.operation.name != "func.func" or function.sym_name.value != "main":
        return None
    if not jax.config.values["jax_use_shardy_partitioner"] or not all(isinstance(x, ir.Value) for x in operands):
        return None
    places = {argument: place for place, argument in enumerate(block.arguments)}
    sources = [_unconstrained(x) for x in operands]
    if not all(compat.is_array(x) for x in results):
        return None
    shapes = [tuple(x.shape) for x in function.type.results if isinstance(x, ir.RankedTensorType)]
    if not all(x in places for x in sources) or shapes != [private.physical_aval(x).shape for x in results]:
        return None
    given, wanted = (
        [_from_attributes(x) for x in function.attributes[name]] if name in function.attributes else []
        for name in ("arg_attrs", "res_attrs")
    )
    arguments = tuple(given[places[x]] if given else None for x in sources)
    return Layout(arguments, tuple(wanted[len(wanted) - len(results) :]) or (None,) * len(results))


def _unconstrained(value: Any) -> Any:
    """The value behind any sharding constraints, which JAX puts on keys and explicitly sharded arguments."""
    while getattr(value.owner, "name", None) == "sdy.sharding_constraint":
        value = value.owner.operands[0]
    return value


def _from_attributes(attributes: Any) -> Placement | None:
    if "sdy.sharding" not in attributes:
        return None
    sharding = sdy.TensorShardingAttr(attributes["sdy.sharding"])
    mesh = map(sdy.MeshAxisAttr, sdy.MeshAttr(sharding.mesh_or_ref).axes)
    axes = map(sdy.DimensionShardingAttr, sharding.dimension_shardings)
    return Placement(
        tuple((x.name, x.size) for x in mesh), tuple(tuple(sdy.AxisRefAttr(x).name for x in axis.axes) for axis in axes)
    )


def placement_of(sharding: Any) -> Placement | None:
    if not isinstance(sharding, NamedSharding) or sharding.mesh.empty:
        return None
    axes = [x if isinstance(x, tuple) else (x,) if isinstance(x, str) else () for x in sharding.spec.partitions]
    return Placement(tuple(sharding.mesh.shape.items()), tuple(axes))


def has_automatic_axes(aval: compat.Aval) -> bool:
    """Whether the value is on a mesh, over some of which XLA chooses its sharding."""
    if not compat.is_array(aval):
        return False
    mesh = aval.sharding.mesh
    return any(mesh.shape[name] > 1 for name in mesh.auto_axes)


def lower_alone(jaxpr: ClosedJaxpr, layout: Layout | None) -> Any:
    """Lowers a jaxpr as a program of its own, on the default device if there is no layout."""
    layout = layout or Layout((None,) * len(jaxpr.in_avals), (None,) * len(jaxpr.out_avals))

    def sharding(aval: compat.Aval, placement: Placement | None) -> NamedSharding | None:
        if placement is None or not placement.mesh:
            return None
        return NamedSharding(_mesh(placement, aval, jaxpr), PartitionSpec(*placement.axes[: aval.ndim]))

    arguments = [
        jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type, sharding=sharding(aval, placement))
        for aval, placement in zip(jaxpr.in_avals, layout.arguments, strict=True)
    ]
    results = list(map(sharding, jaxpr.out_avals, layout.results))
    with jax.core.eval_context(), with_types_of(jaxpr):
        return jit(jaxpr_as_fun(jaxpr), out_shardings=results).lower(*arguments)


def _mesh(placement: Placement, aval: compat.Aval, jaxpr: ClosedJaxpr) -> Mesh:
    """A mesh for a placement. It takes the devices in the order of the program's other meshes, as JAX requires."""
    names, sizes = zip(*placement.mesh, strict=True)
    inner = (getattr(x, "mesh", None) for x, _ in private.get_intermediate_shardings(jaxpr.jaxpr))
    known = [x for x in (private.get_concrete_mesh(), *inner) if isinstance(x, Mesh) and not x.empty]
    devices = known[0].devices if known else np.array(jax.devices()[: math.prod(sizes)])
    typed = aval.sharding.mesh
    types = typed.axis_types if typed.axis_names == names else (AxisType.Auto,) * len(names)
    return Mesh(devices.reshape(sizes), names, axis_types=types)
