"""Time, memory and error of compiled functions. Imports nothing else of jaxshape."""
