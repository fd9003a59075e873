"""Schemas and tools as grammars, and the tokens that those allow."""
