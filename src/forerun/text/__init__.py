"""Text to token ids and back: tokenizers, chat templates, grammars and the parsing of replies."""
