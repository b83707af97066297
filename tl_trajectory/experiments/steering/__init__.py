"""Generating under edits, and finding and judging directions to steer along."""
