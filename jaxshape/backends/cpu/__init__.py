"""Rules that replace XLA's slow lowerings on CPU."""
