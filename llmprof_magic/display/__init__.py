"""Showing runs and results where the user is: in a notebook, or on a terminal."""
