"""Open language models, several times faster, with exactly the same output."""
