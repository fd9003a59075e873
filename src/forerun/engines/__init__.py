"""Engines: tokens in, logits out, and the cache."""
