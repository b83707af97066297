"""Prompts, templates and readers. No torch."""
