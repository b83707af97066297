"""Where a model can be read and changed, and what it supports."""
