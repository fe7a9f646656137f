"""Rolls the Python loops that tracing unrolled back up into scans.

`labels` numbers the operations, and `repeats` finds blocks of numbers that repeat. `search` and `trips` check which of
them are loops. `plan` routes the values in and out, `tradeoff` decides which loops to roll, and `emit` writes them.
"""
