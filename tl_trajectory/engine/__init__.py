"""The batch loop: layouts, capture, readout, the self-check, resuming and workers."""
