"""Prompts, messages and tools, as the token ids that a model was trained on."""
