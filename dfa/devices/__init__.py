"""Devices run operations on one flat array of numbers, the arena. NumPy and OpenCL share one interface."""
