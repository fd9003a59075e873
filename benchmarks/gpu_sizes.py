"""The models and the work that both sides of gpu.py time."""

from dataclasses import dataclass
from typing import Any

from shapes import SHAPES


@dataclass(frozen=True)
class Size:
    target: dict[str, Any]
    drafter: dict[str, Any]
    prompt: list[int]
    new_tokens: int
    long_context: int
    rows: tuple[int, ...]
    repeats: int


_QWEN_HALF_B = {
    "model_type": "qwen2", "vocab_size": 151_936, "hidden_size": 896, "intermediate_size": 4864,
    "num_hidden_layers": 24, "num_attention_heads": 14, "num_key_value_heads": 2, "tie_word_embeddings": True,
}  # fmt: skip
_TINY = {
    "model_type": "llama", "vocab_size": 100, "hidden_size": 32, "intermediate_size": 48,
    "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1,
}  # fmt: skip
_LLAMA_8B = SHAPES["llama-3.1-8b"] | {"rope_scaling": None}
SIZES = {
    "full": Size(_LLAMA_8B, _QWEN_HALF_B, list(range(128)), 128, 4096, (1, 2, 4, 8, 16, 32, 48, 64), 5),
    "tiny": Size(_TINY, _TINY, list(range(8)), 6, 70, (1, 4), 1),
}
