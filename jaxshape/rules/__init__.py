"""Local rewrites, one family to a file."""
