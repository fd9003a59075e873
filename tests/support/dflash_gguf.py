"""GGUF files of the tiny DFlash and DSpark heads, named and changed as by llama.cpp's converter."""

import re

import numpy as np
from support import dflash, gguf_files

_KEYS = {
    "block_count": "num_hidden_layers", "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size", "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads", "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim", "attention.value_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps", "attention.sliding_window": "sliding_window",
    "attention.causal": "is_causal", "embedding_scale": "input_embedding_scale",
    "logit_scale": "output_multiplier", "final_logit_softcapping": "final_logit_softcapping",
}  # fmt: skip
# Each pattern is replaced in turn.
_NAMES = {
    "^layers": "blk", "^norm": "output_norm", "hidden_norm": "enc.output_norm", "embed_tokens": "token_embd",
    "lm_head": "output", r"markov_head\.": "", "confidence_head.proj": "conf_proj",
    "input_layernorm": "attn_norm", "self_attn.o_proj": "attn_output", r"self_attn.(.)_proj": r"attn_\1",
    r"self_attn\.": "attn_", r"mlp.(\w+)_proj": r"ffn_\1", "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm", "layer_scalar": "layer_output_scale.weight",
}  # fmt: skip


def translated(head):
    """The metadata and tensors of a `dflash.Reference`."""
    recipe, config, tensors = head.recipe, head.layers | head.recipe.stated, _tensors(head)
    keys = {key: config.get(name) for key, name in _KEYS.items()}
    rope = config["rope_parameters"].get(dflash.FULL, config["rope_parameters"])
    keys |= {"block_size": recipe.rows, "target_layers": list(recipe.states)}
    keys["rope.freq_base"] = float(rope["rope_theta"])
    if "sliding_window" in config:
        keys["attention.sliding_window_pattern"] = [kind == dflash.SLIDING for kind in config["layer_types"]]
    if rope["rope_type"] == "yarn":
        keys |= {"rope.scaling.type": "yarn", "rope.scaling.factor": rope["factor"]}
        keys["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
    if share := config.get("partial_rotary_factor"):
        keys["rope.dimension_count"] = int(config["head_dim"] * share)
    if recipe.dialect != "z-lab":
        keys["sample_from_anchor"] = not recipe.first_slot
        keys["has_confidence_head"] = recipe.confidence is not None
    if recipe.dialect == "Gemma":
        size = config["global_head_dim"]
        keys |= dict.fromkeys(
            ("attention.key_length", "attention.value_length", "rope.dimension_count"), size
        )
        keys |= {
            "attention.head_count_kv": config["num_global_key_value_heads"], "attention.scale": 1.0,
            "embedding_scale": config["hidden_size"] ** 0.5, "hidden_activation": "gelu_pytorch_tanh",
        }  # fmt: skip
        rotary = np.arange(size // 2) < size // 2 * rope["partial_rotary_factor"]
        tensors["rope_freqs.weight"] = np.where(rotary, 1, 1e30)
    metadata = {f"dflash.{key}": value for key, value in keys.items()} | gguf_files.TOKENIZER
    return {"general.architecture": "dflash", "tokenizer.ggml.mask_token_id": dflash.MASK} | metadata, tensors


def _tensors(head):
    dialect, found = head.recipe.dialect, {}
    names = _NAMES | {"post_attention_layernorm": "post_attention_norm" if dialect == "Gemma" else "ffn_norm"}
    for name, tensor in head.tensors().items():
        array = tensor.numpy()
        if dialect == "Liquid" and re.search(r"\.[qk]_(proj|norm)", name):
            heads = array.reshape(-1, head.layers["head_dim"], *array.shape[1:])
            array = np.concatenate([heads[:, ::2], heads[:, 1::2]], 1).reshape(array.shape)
        for pattern, new in names.items():
            name = re.sub(pattern, new, name)
        found[name] = array
    if found.pop("t2d", None) is not None:
        found["d2t"] = head.tokens.numpy(), "I64"
    elif dialect != "Gemma":
        found.pop("output.weight", None)
    return found


def save(head, folder, dtype="F32"):
    return gguf_files.write(folder / "dflash-tiny.gguf", *translated(head), dtype)
