"""Where transformers splits text otherwise than tokenizer.json says.

transformers 5 rebuilds a tokenizer from its `tokenizer_class`, and keeps little of the file but the
vocabulary. Forerun follows it in the cases below, so that both give a prompt the same ids.
"""

from typing import Any


def with_class_rules(description: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    """tokenizer.json's content, as the class that tokenizer_config.json names would build it."""
    match config.get("tokenizer_class"), description:
        # SmolLM2. Splitting at digits first would keep the two newlines of "\n\n1." in one token.
        case "GPT2Tokenizer" | "GPT2TokenizerFast", {
            "pre_tokenizer": {"pretokenizers": [{"type": "Digits"}, {"type": "ByteLevel"} as byte_level]}
        }:
            return description | {"pre_tokenizer": byte_level}
        # Llama 2. The file's normalizer would put a space after every special token.
        case "LlamaTokenizer" | "LlamaTokenizerFast", {
            "normalizer": {"normalizers": [{"type": "Prepend"}, {"type": "Replace"}]},
            "decoder": {"decoders": [*steps, {"type": "Strip"}]},
        }:
            scheme = "always" if config.get("legacy") else "first"
            if config.get("add_prefix_space") is False:
                scheme = "never"
                description = description | {"decoder": {"type": "Sequence", "decoders": steps}}
            metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
            return description | {"normalizer": None, "pre_tokenizer": metaspace}
    return description
