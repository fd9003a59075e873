"""Where tokenizer.json is known to depart from the tokenizer that the model was trained with."""

from collections.abc import Mapping
from typing import Any

import tokenizers
from tokenizers.processors import TemplateProcessing

from forerun.text.tokenizer.pre_tokenizers import TEKKEN

_TEKKEN_START = ("<unk>", "<s>", "</s>", "[INST]")
_ALWAYS_TEKKEN = ("mistral3", "ministral", "ministral3", "pixtral", "voxtral")


def is_tekken(ids: Mapping[str, int], model_type: str = "") -> bool:
    """Whether a byte-level vocabulary is Mistral's Tekken. The architecture alone does not tell."""
    known = _TEKKEN_START[:-1] if model_type == "mistral" else _TEKKEN_START
    return model_type in _ALWAYS_TEKKEN or all(ids.get(text) == token for token, text in enumerate(known))


def with_trained_pattern(description: dict[str, Any], model_type: str) -> dict[str, Any]:
    """tokenizer.json's content, with the pattern that cut the model's training text into words."""
    match description.get("pre_tokenizer"):
        case {"pretokenizers": [{"pattern": {"Regex": str(words)}} as split, {"type": "ByteLevel"} as last]}:
            added = {token["content"]: token["id"] for token in description.get("added_tokens", ())}
            # Mistral Small 3.1 and its kin were converted with the converter's default, which is GPT-4's.
            if words.startswith("(?i:'s|") and is_tekken(added, model_type):
                words = TEKKEN
            # Qwen3.5 keeps combining marks in their word. Copies saved through Qwen2's class have lost that.
            elif model_type.startswith("qwen3_5"):
                words = words.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+")
                words = words.replace(r"\s\p{L}\p{N}", r"\s\p{L}\p{M}\p{N}")
            steps = [{**split, "pattern": {"Regex": words}}, last]
            return description | {"pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}}
    return description


def correct_special_tokens(backend: tokenizers.Tokenizer, start: str | None) -> None:
    """`start` is the BOS, if tokenizer_config.json says that every text gets it."""
    # Llama 2's normalizer puts a space before a token too, and then finds "</s>" only after a space.
    if (normalizer := backend.normalizer) is not None:
        for token in backend.get_added_tokens_decoder().values():
            text = token.content
            if token.special and token.normalized and normalizer.normalize_str(text) != text:
                flags = {flag: getattr(token, flag) for flag in ("single_word", "lstrip", "rstrip")}
                backend.add_special_tokens([tokenizers.AddedToken(text, normalized=False, **flags)])
                backend.normalizer = normalizer  # Setting it makes the library spell its tokens anew.
    # The distilled DeepSeek models ask for a BOS in tokenizer_config.json, and not in tokenizer.json.
    if start is not None and not backend.encode("").ids:
        first = {"id": "start", "ids": [backend.token_to_id(start)], "tokens": [start]}
        backend.post_processor = TemplateProcessing(single="start $A", special_tokens=[first])
