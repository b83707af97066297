"""Experiments that read passes."""
