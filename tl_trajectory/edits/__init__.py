"""Interventions: printable values that turn into TransformerLens hooks."""
