"""Layers, activations, losses and initializers."""
