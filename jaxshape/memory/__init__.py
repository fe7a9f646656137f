"""Lowers the peak memory of a program, by running it in chunks and by recomputing values."""
