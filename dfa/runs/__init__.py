"""What a run leaves on disk. Tensors are keyed by layer, never by rank."""
