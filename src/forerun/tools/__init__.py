"""Jobs that use a loaded model."""
