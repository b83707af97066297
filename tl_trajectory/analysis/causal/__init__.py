"""The statistics of experiments that change a pass."""
