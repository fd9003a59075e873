"""The keys of Gemma 3 and 4."""

from forerun.errors import UnsupportedError
from forerun.models.attention import FULL, SLIDING
from forerun.models.fields import Fields
from forerun.models.gguf.configs.keys import Config, Stored, dense, experts, main_rope, shared_sizes, windows

_GEMMA3_27B_LAYERS = 62


def gemma3(keys: Fields, stored: Stored) -> Config:
    config = dense(keys, stored)
    layers, by_width = config["num_hidden_layers"], config["hidden_size"] // config["num_attention_heads"]
    scalar = by_width if layers == _GEMMA3_27B_LAYERS else config["head_dim"]
    return config | _gemma(keys, layers, config["rope_parameters"]) | {"query_pre_attn_scalar": scalar}


def gemma4(keys: Fields, stored: Stored) -> Config:
    config = shared_sizes(keys, stored)
    layers = config["num_hidden_layers"]
    config |= _gemma(keys, layers, main_rope(keys, stored))
    sizes = {FULL: config["head_dim"], SLIDING: keys.size("attention.key_length_swa")}
    keys.only("attention.value_length_swa", sizes[SLIDING])
    keys.only("rope.dimension_count", sizes[FULL])
    keys.only("rope.dimension_count_swa", sizes[SLIDING])
    kinds, inner = config["layer_types"], keys.sizes("feed_forward_length", layers)
    if kinds[-1] != FULL:
        raise UnsupportedError(f"{keys.source} ends on a layer with a window, which Gemma 4 does not")
    kv_heads = keys.sizes("attention.head_count_kv", layers)
    if "expert_count" in keys:
        config |= experts(keys, "top_k_experts") | {"enable_moe_block": True}
    value_names = {f"blk.{kinds.index(FULL)}.{name}.weight" for name in ("attn_v", "attn_qkv")}
    return config | {
        "num_key_value_heads": kv_heads[0],
        "per_layer_config": {
            str(layer): {"head_dim": sizes[kind], "num_key_value_heads": kv_heads[layer]}
            for layer, kind in enumerate(kinds)
        },
        "intermediate_size": inner[0],
        "use_double_wide_mlp": inner[-1] != inner[0],
        "attention_k_eq_v": value_names.isdisjoint(stored),
        "num_kv_shared_layers": keys.size("attention.shared_kv_layers", 0, least=0),
        "hidden_size_per_layer_input": keys.size("embedding_length_per_layer_input", 0, least=0),
    }


def _gemma(keys: Fields, layers: int, rope: Config) -> Config:
    cap = "final_logit_softcapping"
    return windows(keys, layers, 6, rope, 1e4) | {cap: keys.number(cap) if cap in keys else None}
