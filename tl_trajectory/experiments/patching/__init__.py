"""Experiments that write one prompt's activations into another's pass."""
