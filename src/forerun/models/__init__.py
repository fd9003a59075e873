"""Finding and reading checkpoints, and the operations of each family of models."""
