"""Pure functions from a recording to metrics, tables and notes."""
