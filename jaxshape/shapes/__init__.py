"""One trace for all sizes, and one compilation for each bucket of sizes."""
