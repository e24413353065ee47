"""Activations, losses and optimizers, each written once and run by every device."""
