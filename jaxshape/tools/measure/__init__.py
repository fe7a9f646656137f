"""Time, memory and error of compiled functions."""
