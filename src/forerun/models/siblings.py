"""The small model that `draft="auto"` takes for each known target."""

from collections.abc import Mapping
from typing import Any

_SHAPE = ("model_type", "vocab_size", "hidden_size", "num_hidden_layers")

# By shape and not by name, so that a local copy or a fine-tune finds its sibling too.
_SIBLINGS = [
    (("llama", 49152, 2048, 24), "HuggingFaceTB/SmolLM2-135M-Instruct"),  # SmolLM2-1.7B
    (("llama", 49152, 960, 32), "HuggingFaceTB/SmolLM2-135M-Instruct"),  # SmolLM2-360M
]


def sibling(config: Mapping[str, Any]) -> str | None:
    shape = tuple(config.get(name) for name in _SHAPE)
    return next((name for known, name in _SIBLINGS if known == shape), None)
