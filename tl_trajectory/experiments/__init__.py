"""Protocols and readouts that need the model."""
