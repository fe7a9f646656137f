"""Sorting, selection and search. Ties, NaNs and signed zeros come out as in the original."""
