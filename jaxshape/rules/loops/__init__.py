"""Moves work out of loops and branches, and gives what stays a form that runs well there."""
