"""The schema of results, their provenance, files and run folders. No torch."""
