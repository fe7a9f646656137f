"""Pads arguments and trims results in NumPy. On the device, each would compile once for every size."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxshape.compat import is_key
from jaxshape.compat.arrays import with_weak_type
from jaxshape.shapes.padding.interpreter import UnmaskableError


def check_placement(x: Any, axes: list[int]) -> None:
    """Refuses an argument whose shards would change if it were padded along `axes`."""
    if not isinstance(x, jax.Array) or len(x.sharding.device_set) == 1:
        return
    shard = x.sharding.shard_shape(x.shape)
    if not x.is_fully_addressable or any(shard[axis] != x.shape[axis] for axis in axes):
        raise UnmaskableError("an argument is sharded along a padded axis, or across processes")


def pad(x: Any, shape: tuple[int, ...]) -> Any:
    def grow(values: np.ndarray) -> np.ndarray:
        grown = np.zeros(shape + values.shape[len(shape) :], values.dtype)
        grown[tuple(map(slice, values.shape))] = values
        return grown

    if x.shape == shape:
        return x
    is_plain = isinstance(x, jax.Array) and isinstance(x.dtype, np.dtype) and not (x.committed or x.weak_type)
    return _through_host(np.asarray(x) if is_plain else x, grow)  # `jit` takes NumPy faster than `device_put` does


def trim(x: Any, shape: tuple[int, ...]) -> Any:
    return x if x.shape == shape else _through_host(x, lambda values: values[tuple(map(slice, shape))])


def _through_host(x: Any, change: Callable[[np.ndarray], np.ndarray]) -> Any:
    """`change(x)`, with the type and the placement of `x`."""
    if not isinstance(x, jax.Array):
        return change(x)
    if is_key(x.dtype):
        data = _through_host(jax.random.key_data(x), change)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
    values = change(np.asarray(x))
    result = jax.device_put(values, _sharding_for(x.sharding, values.shape) if x.committed else None)
    return with_weak_type(result) if x.weak_type else result


def _sharding_for(sharding: Any, shape: tuple[int, ...]) -> Any:
    """Returns the sharding, or a replicated one if the trimmed shape does not divide evenly among the devices."""
    try:
        sharding.shard_shape(shape)
    except ValueError:
        return jax.NamedSharding(sharding.mesh, jax.P())
    return sharding
