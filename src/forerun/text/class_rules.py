"""Where transformers splits text otherwise than tokenizer.json says.

transformers 5 rebuilds a tokenizer from its `tokenizer_class`, and keeps little of the file but the
vocabulary. Forerun follows it in the cases below, so that both give a prompt the same ids.
"""

from typing import Any

from forerun.text.config import TokenizerConfig

_MISTRAL = ("mistral", "mistral3", "ministral", "ministral3", "mixtral")


def with_class_rules(description: dict[str, Any], config: TokenizerConfig) -> dict[str, Any]:
    """tokenizer.json's content, as the class that transformers picks would build it."""
    match _tokenizer_class(config), description:
        # SmolLM2. Splitting at digits first would keep the two newlines of "\n\n1." in one token.
        case "GPT2Tokenizer", {
            "pre_tokenizer": {"pretokenizers": [{"type": "Digits"}, {"type": "ByteLevel"} as byte_level]}
        }:
            return description | {"pre_tokenizer": byte_level}
        # Llama 2. The file's normalizer would put a space after every special token.
        case "LlamaTokenizer", {
            "normalizer": {"normalizers": [{"type": "Prepend"}, {"type": "Replace"}]},
            "decoder": {"decoders": [*steps, {"type": "Strip"}]},
        }:
            scheme = "always" if config.fields.get("legacy") else "first"
            if config.fields.get("add_prefix_space") is False:
                scheme = "never"
                description = description | {"decoder": {"type": "Sequence", "decoders": steps}}
            metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
            return description | {"normalizer": None, "pre_tokenizer": metaspace}
        # Qwen3.5 keeps combining marks in their word. Copies saved through Qwen2's class have lost that.
        case "Qwen3_5Tokenizer", {
            "pre_tokenizer": {"pretokenizers": [{"pattern": {"Regex": str(words)}} as split, byte_level]}
        }:
            words = words.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(
                r"\s\p{L}\p{N}", r"\s\p{L}\p{M}\p{N}"
            )
            steps = [{**split, "pattern": {"Regex": words}}, byte_level]
            return description | {"pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}}
    return description


def _tokenizer_class(config: TokenizerConfig) -> str | None:
    if config.model_type in _MISTRAL:
        return None
    if config.model_type.startswith("qwen3_5"):
        return "Qwen3_5Tokenizer"
    return str(config.fields.get("tokenizer_class")).removesuffix("Fast")
