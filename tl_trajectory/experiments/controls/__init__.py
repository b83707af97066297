"""Experiments that take something away, or reorder it."""
