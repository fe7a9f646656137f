"""Acts on the Python process and its files. Nothing here knows of JAX."""
