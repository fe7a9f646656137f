"""Working beside the other processes under `jax.distributed`, without ever waiting for one."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
from jax.extend.core import nonempty_axis_env_DO_NOT_USE

from jaxshape.compat.private import distributed_state


@contextlib.contextmanager
def on_one_device(device: Any) -> Iterator[None]:
    """A context that computes at once and on this device alone, whatever trace or mesh is active."""
    with jax.core.eval_context(), jax.set_mesh(None), jax.default_device(device), jax.transfer_guard("allow"):
        yield


def is_on_a_shard() -> bool:
    """Whether this is the body of a `shard_map`, whose values and collectives need the other devices."""
    return nonempty_axis_env_DO_NOT_USE()


def lookup(key: str) -> str | None:
    """The value that some process has proposed under this key, or None."""
    client = distributed_state.client
    try:
        return client and client.key_value_try_get(f"jaxshape/{key}")
    except jax.errors.JaxRuntimeError as error:
        if "NOT_FOUND" not in str(error):
            raise
        return None


def propose(key: str, value: str) -> str:
    """Offers a value for a key, and returns the one that any process offered first."""
    client = distributed_state.client
    if client is None:
        return value
    try:
        client.key_value_set(f"jaxshape/{key}", value)
    except jax.errors.JaxRuntimeError as error:
        if "ALREADY_EXISTS" not in str(error):
            raise
    return client.key_value_try_get(f"jaxshape/{key}")
