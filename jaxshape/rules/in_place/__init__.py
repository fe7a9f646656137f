"""Gives loops a form in which XLA updates a carried buffer where it lies, and copies it at no step."""
