"""Tables, and findings in words."""
