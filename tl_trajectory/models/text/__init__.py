"""From prompts and answers to tokens."""
