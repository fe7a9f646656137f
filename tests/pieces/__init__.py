"""The pieces of random programs, by area: see `generator.py`."""
