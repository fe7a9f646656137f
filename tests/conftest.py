"""Gives the whole test run 8 CPU devices. This must happen before JAX starts a backend."""

import os

_DEVICE_COUNT = "--xla_force_host_platform_device_count"

if _DEVICE_COUNT not in os.environ.get("XLA_FLAGS", ""):
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {_DEVICE_COUNT}=8".strip()
