"""Solves, inverses, determinants and factorizations. `docs/linear-algebra.md` gives an overview."""
