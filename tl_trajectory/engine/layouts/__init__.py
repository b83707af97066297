"""How jobs lie in a batch."""
