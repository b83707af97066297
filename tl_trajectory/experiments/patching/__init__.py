"""`patch_sweep`: maps of what restores an answer."""
