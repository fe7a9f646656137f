"""Rolls the Python loops that tracing unrolled back up into scans.

labels -> repeats -> loops -> plans -> ledger -> scans
"""
