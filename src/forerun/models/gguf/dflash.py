"""From llama.cpp's file of a DFlash or DSpark head back to the config and the tensors that it was made of."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from forerun.errors import ForerunError
from forerun.models.attention import FULL, SLIDING
from forerun.models.derived import Derived, integers, reshaped
from forerun.models.fields import Fields, Tensors
from forerun.models.gguf.configs import own_keys
from forerun.models.gguf.configs.keys import Config, Stored, uniform
from forerun.models.gguf.expansion import expand
from forerun.models.gguf.tensors import named_tensors
from forerun.models.graph import Weight
from forerun.models.heads import GGUF_MARKOV
from forerun.models.heads.dflash_config import refusals
from forerun.models.net import FUNCTIONS, MAX_LAYERS

_CONFIDENCE = "conf_proj.weight"
_NAMES = {
    "enc.output_norm.weight": "hidden_norm.weight", GGUF_MARKOV: "markov_head.markov_w1.weight",
    "markov_w2.weight": "markov_head.markov_w2.weight", _CONFIDENCE: "confidence_head.proj.weight",
    "conf_proj.bias": "confidence_head.proj.bias",
}  # fmt: skip
_NUMBERS = {
    "embedding_scale": "input_embedding_scale", "logit_scale": "output_multiplier",
    "final_logit_softcapping": "final_logit_softcapping",
}  # fmt: skip


def read_dflash(metadata: Mapping[str, Any], stored: Stored, origin: str) -> tuple[Config, Tensors]:
    """What `dflash` takes."""
    with refusals():
        keys = own_keys("dflash", metadata, origin)
        config = _layers(keys, stored) | _block(keys, stored, metadata)
        keys.refuse_rest()
        named = {
            _NAMES.get(name, name.removeprefix("model.")): _restored(name, weight)
            for name, weight in named_tensors(stored, config).items()
        }
        return config, Tensors(expand(named, origin), origin, converted=True)


def _is_gemma(stored: Stored) -> bool:
    return "blk.0.post_ffw_norm.weight" in stored


def _layers(keys: Fields, stored: Stored) -> Config:
    config, gemma = uniform(keys, stored), _is_gemma(stored)
    keys.ignore("rope.dimension_sections")  # text has one position for all the axes
    window = keys.size("attention.sliding_window", 0, least=0)
    slides = keys.listed(
        "attention.sliding_window_pattern", [False, True], [False] * config["num_hidden_layers"]
    )
    function = keys.choice("hidden_activation", list(FUNCTIONS), "silu")
    config |= {
        "model_type": "gemma4_text" if gemma else "qwen3",
        "intermediate_size": keys.size("feed_forward_length"),
        "hidden_activation" if gemma else "hidden_act": function,
        "sliding_window": window or None,
        "layer_types": [SLIDING if window and each else FULL for each in slides],
    }
    if gemma:
        keys.only("attention.scale", 1)
        config |= {"global_head_dim": config["head_dim"], "attention_k_eq_v": True}
        config["rope_parameters"] = {FULL: config["rope_parameters"]}
    if (rotary := keys.size("rope.dimension_count", size := config["head_dim"])) != size:
        config["partial_rotary_factor"] = rotary / size
    return config


def _block(keys: Fields, stored: Stored, metadata: Mapping[str, Any]) -> Config:
    if not isinstance(tokens := metadata.get("tokenizer.ggml.tokens"), list):
        raise ForerunError(f"{keys.source} lacks its target's tokenizer.ggml.tokens; use another file.")
    # The converter writes this key for every class but z-lab's. Its first releases wrote it for none.
    dspark = "sample_from_anchor" in keys or GGUF_MARKOV in stored
    keys.assume(sample_from_anchor=dspark)
    keys.ignore("has_confidence_head")
    declared = (
        "Gemma4DSparkModel" if _is_gemma(stored) else "Qwen3DSparkModel" if dspark else "DFlashDraftModel"
    )
    config = {
        "architectures": [declared],
        "vocab_size": len(tokens),
        "draft_vocab_size": stored["d2t"].shape[0] if "d2t" in stored else None,
        "target_layer_ids": [each - 1 for each in keys.integers("target_layers", least=0, most=MAX_LAYERS)],
        "block_size": keys.size("block_size", 16),
        "mask_token_id": Fields(metadata, keys.source).size("tokenizer.ggml.mask_token_id", least=0),
        "sample_from_anchor": keys.flag("sample_from_anchor"),
        "is_causal": metadata.get("dflash.attention.causal"),
        "markov_rank": stored[GGUF_MARKOV].shape[-1] if GGUF_MARKOV in stored else 0,
    }
    keys.ignore("attention.causal")
    if (confidence := stored.get(_CONFIDENCE)) is not None:
        wide = confidence.shape[-1] > keys.size("embedding_length")
        config |= {"enable_confidence_head": True, "confidence_head_with_markov": wide}
    return config | {name: keys.number(key) for key, name in _NUMBERS.items() if key in keys}


def _restored(name: str, weight: Weight) -> Weight:
    shape = weight.shape
    if name == "d2t":  # The file has the target's tokens, and the checkpoint their distances.
        return Derived(
            shape, 4 * shape[0], lambda: (integers(weight) - np.arange(shape[0])).astype(np.float32)
        )
    # Quantizing drops axes of one element.
    return reshaped(weight, 1, *shape) if name == _CONFIDENCE and len(shape) == 1 else weight
