"""The engine for any model that transformers can run. No other folder imports torch."""
