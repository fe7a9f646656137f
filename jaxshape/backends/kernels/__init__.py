"""Algorithms written in `jax.numpy` and `lax`, for rules to emit. They know nothing of graphs or costs."""
