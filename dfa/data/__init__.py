"""One reader for each format, and the preprocessing that is saved with a model."""
