"""Tracers: the collectors that find out where a run's time went."""
