"""From jobs to activations. It knows no prompts, no options and no xarray."""
