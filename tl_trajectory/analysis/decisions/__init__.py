"""Margins, regimes and terms: how an answer forms."""
