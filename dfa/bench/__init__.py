"""Measurements: speed-up by ranks, other libraries on the same work, and simulated machines."""
