"""Computes only the part of a value that its readers use."""
