"""Engines: tokens in, logits out, and the KV cache."""
