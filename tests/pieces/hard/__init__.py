"""Pieces for the accuracy run, at sizes where rewrites pay. Their `draw` is a `hard_programs.HardDraw`."""
