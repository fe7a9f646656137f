"""Facts about a graph, each a pure function of it."""
