"""Pure functions from a recording to figures, tables and notes."""
