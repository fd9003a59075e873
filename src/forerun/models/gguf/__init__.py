"""GGUF files, translated into the config and the tensors that the families read."""
