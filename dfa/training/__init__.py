"""A training run, from its settings to its run folder."""
