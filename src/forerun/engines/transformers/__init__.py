"""The engine for any model that transformers can run. Only it and the cuda engine import torch."""
