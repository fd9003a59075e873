"""What converters left out of files of the architecture `llama`, and how those models are recognized.

Fine-tunes change names and add a few tokens, but keep the shape and the base of RoPE.
"""

import re
from collections.abc import Mapping
from typing import Any

_MISTRAL_7B = re.compile(r"mistral.*v0[._]1", re.IGNORECASE)
_MISTRAL_WINDOW, _MISTRAL_CONTEXT = 4096, 32_768
_LLAMA3_VOCABULARIES, _LLAMA3_1_CONTEXT = range(128_256, 128_512), 131_072
_LLAMA3_1_ROPE = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 8192}


def omitted(config: Mapping[str, Any], metadata: Mapping[str, Any]) -> dict[str, Any]:
    """The fields that the config lacks. If a sliding window is only suspected, the context ends there."""
    rope, context = config["rope_parameters"], config["max_position_embeddings"]
    if window := config["sliding_window"]:
        return _windowed(window)
    if rope["factor"] != 1 or "frequency_divisors" in rope:
        return {}
    shape = config["hidden_size"], config["intermediate_size"], config["num_key_value_heads"]
    if rope["rope_theta"] == 1e4 and context > _MISTRAL_WINDOW:
        # From v0.2 on, Mistral 7B has a larger base and no window.
        names = [str(value) for key, value in metadata.items() if re.fullmatch(r"general\..*name", key)]
        if shape == (4096, 14_336, 8) or any(map(_MISTRAL_7B.search, names)):
            return _windowed(_MISTRAL_WINDOW)
        if context == _MISTRAL_CONTEXT:
            return {"max_position_embeddings": _MISTRAL_WINDOW}
    if rope["rope_theta"] == 1e8 and shape == (4096, 12_288, 8):
        # Ministral 8B, most of whose layers have a window of this size.
        return {"max_position_embeddings": min(context, _MISTRAL_CONTEXT)}
    is_llama3 = rope["rope_theta"] == 5e5 and config["vocab_size"] in _LLAMA3_VOCABULARIES
    if is_llama3 and context == _LLAMA3_1_CONTEXT:
        # Converted before the format could hold its scaling.
        return {"rope_parameters": rope | _LLAMA3_1_ROPE}
    return {}


def _windowed(window: int) -> dict[str, Any]:
    return {"model_type": "mistral", "sliding_window": window}
