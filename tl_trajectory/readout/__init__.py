"""From activations to variables: scorers and measures."""
