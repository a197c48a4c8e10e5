"""Measuring on purpose: repeats, sweeps, and models in fresh processes."""
