"""The geometry of logit updates."""
