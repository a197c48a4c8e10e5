"""Turning results into plots, cards, text and files. Nothing here knows about a notebook."""
