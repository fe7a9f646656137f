"""Rewrites of whole regions."""
