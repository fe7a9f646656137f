"""Rewrites that hold on every backend. `rewrite/schedule.py` gives their order."""
