"""Operations on the buffers of JAX's arrays that its public interface lacks."""

from typing import Any

import jax
import numpy as np

from jaxshape.compat import is_key


def release(array: Any) -> None:
    """Makes `array` a deleted array, and leaves its buffers to the other arrays that share them.

    `delete` and donation destroy the buffers for all of them. So the array first trades its buffers
    for empty ones, and only those are deleted.
    """
    if is_key(array.dtype):
        array = array._base_array
    nothing = np.zeros((0,) * array.ndim, array.dtype)
    shards = [jax.device_put(nothing, shard.data.sharding) for shard in array.addressable_shards]
    hollow = type(array)(array.aval, array.sharding, shards, committed=array.committed, _skip_checks=True)
    array._replace_with(hollow)
    vars(array).pop("addressable_shards", None)  # this cache would keep the buffers alive
    array.delete()


def with_weak_type(array: jax.Array) -> jax.Array:
    """The same buffers, weakly typed. Every public way to say so compiles once for each shape."""
    concrete: Any = array
    aval = concrete.aval.update(weak_type=True)
    return type(concrete)(aval, array.sharding, concrete._arrays, committed=array.committed)


def buffers(array: Any) -> list[tuple[int, int]]:
    """The address and the size of each of an array's buffers in this process. Anything else has none."""
    if not isinstance(array, jax.Array) or isinstance(array, jax.Ref):
        return []
    if is_key(array.dtype):
        array = array._base_array  # type: ignore[attr-defined]
    # Not `addressable_shards`, whose cache would keep a donated array from being reused.
    return [(shard.unsafe_buffer_pointer(), shard.nbytes) for shard in array._arrays if shard.size]
