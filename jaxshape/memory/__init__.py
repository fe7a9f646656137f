"""Liveness, buffers, and ways to need less memory."""
