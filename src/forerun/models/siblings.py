"""The small model that `draft="auto"` takes for each known target."""

from collections.abc import Mapping
from typing import Any

_LLAMA = ("model_type", "vocab_size", "hidden_size", "num_hidden_layers")
_WHISPER = ("model_type", "vocab_size", "d_model", "decoder_layers")
_SMOL, _TINY = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai/whisper-tiny"

# By shape and not by name, so that a local copy or a fine-tune finds its sibling too.
_SIBLINGS = [
    (_LLAMA, ("llama", 49152, 2048, 24), _SMOL),  # SmolLM2-1.7B
    (_LLAMA, ("llama", 49152, 960, 32), _SMOL),  # SmolLM2-360M
    (_WHISPER, ("whisper", 51865, 768, 12), _TINY),  # small
    (_WHISPER, ("whisper", 51865, 1024, 24), _TINY),  # medium
    (_WHISPER, ("whisper", 51865, 1280, 32), _TINY),  # large and large-v2
]


def sibling(config: Mapping[str, Any]) -> str | None:
    return next((name for keys, shape, name in _SIBLINGS if tuple(map(config.get, keys)) == shape), None)
