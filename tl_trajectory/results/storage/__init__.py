"""Files, run folders, and the upgrade of old ones."""
