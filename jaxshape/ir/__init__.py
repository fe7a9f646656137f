"""The graph, and its ways to and from JAX."""
