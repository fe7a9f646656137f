"""Pieces for the long run alone: they are costly, and JAX refuses some of their draws."""
