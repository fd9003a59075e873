"""Text to token ids and back: the tokenizer, chat templates, streaming and stop strings."""
