"""What acts on real arrays."""
