"""Intervals, ranks and groups. It knows nothing of language models."""
