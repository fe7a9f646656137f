"""Runs the regions of a graph that hold large values in loops, a part of one axis at a time."""
