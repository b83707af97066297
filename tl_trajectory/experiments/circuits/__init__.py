"""Scoring edges, and finding circuits among them."""
