"""Convolutions, pooling, and products that are running sums."""
