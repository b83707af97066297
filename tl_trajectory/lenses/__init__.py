"""Ways to read an inner layer through the unembedding."""
