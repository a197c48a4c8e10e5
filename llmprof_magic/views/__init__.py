"""Showing a recording: charts, pictures, the card, plain text and exports."""
