"""`mode="stepwise"`: each call runs on the aliasing plan for its own shapes."""

from typing import Any
from weakref import WeakKeyDictionary

import jax

from jaxshape import compat, pipeline
from jaxshape.api.wrapper import Dispatcher, Prepared
from jaxshape.compat.devices import Machine
from jaxshape.compat.traced import Boundary, boundary, flat_arguments
from jaxshape.ir.builder import is_too_large
from jaxshape.rewrite.options import Options
from jaxshape.stepwise.kernels import Kernels
from jaxshape.stepwise.planner import place
from jaxshape.stepwise.runner import Executable, Execution
from jaxshape.stepwise.steps import split


class Stepwise(Dispatcher):
    """A function that runs step by step. Under a transformation it runs fused, as there are no buffers to plan."""

    def __init__(self, jitted: Any, options: Options) -> None:
        super().__init__(jitted, options)
        self._kernels: Kernels | None = None
        self._executables: WeakKeyDictionary[Any, dict[Machine, Executable]] = WeakKeyDictionary()

    def prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Prepared | None:
        if compat.is_jit_disabled() or compat.is_tracing():
            return None
        traced = self.jitted.trace(*args, **kwargs)  # JAX caches it, by the types of the arguments
        leaves, edge = flat_arguments(self.jitted, args, kwargs), boundary(traced)
        if is_too_large(edge.jaxpr):
            return None  # the jitted function reports that
        placed = [x.sharding for x in leaves if isinstance(x, jax.Array) and x.committed]
        if len({frozenset(sharding.device_set) for sharding in placed}) > 1 or not _agree(leaves, edge):
            traced.lower()  # raises JAX's own error, before anything is donated
        machine = edge.machine(leaves)
        known = self._executables.setdefault(edge.jaxpr, {})
        if machine not in known:
            graph = pipeline.rewrite(edge.jaxpr, self._options, machine).after
            steps = split(graph, edge.names, edge.donated)
            self._kernels = self._kernels or Kernels(edge.compiler_options)
            known[machine] = Executable(steps, place(steps.program), self._kernels)
        run = lambda: jax.tree.unflatten(traced.out_tree, Execution(known[machine], edge, leaves).finish())
        return Prepared(run, bool(edge.jaxpr.effects))

    def clear_cache(self) -> None:
        self.jitted.clear_cache()
        self._executables.clear()
        self._kernels = None


def _agree(leaves: list[Any], edge: Boundary) -> bool:
    """Whether each argument that is committed to a place is where `in_shardings` wants it."""
    pairs = zip([*edge.captured, *leaves], edge.in_shardings, strict=True)
    return all(
        x.sharding.is_equivalent_to(wanted, x.ndim)
        for x, wanted in pairs
        if wanted and isinstance(x, jax.Array) and x.committed
    )
