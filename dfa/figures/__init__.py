"""Pictures of runs and benchmark results."""
