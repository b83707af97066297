"""From rows to results: chunks, resuming and Ray. Nothing here knows a model."""
