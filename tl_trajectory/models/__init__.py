"""All that knows TransformerLens versions and model families."""
