"""Readers of the keys that several architectures share."""

from collections.abc import Mapping
from typing import Any

from forerun.errors import ForerunError
from forerun.models.attention import FULL, MAX_HEAD_SIZE, SLIDING
from forerun.models.derived import floats
from forerun.models.fields import Fields
from forerun.models.graph import Weight
from forerun.models.net import MAX_EXPERTS, MAX_LAYERS

Config = dict[str, Any]
Stored = Mapping[str, Weight]

KV_HEADS, ROPE_DIVISORS = "attention.head_count_kv", "rope_freqs.weight"
LONGROPE = {"short_factor": "rope_factors_short.weight", "long_factor": "rope_factors_long.weight"}


def shared_sizes(keys: Fields, stored: Stored) -> Config:
    width, heads = keys.size("embedding_length"), keys.size("attention.head_count")
    size = keys.size("attention.key_length", width // heads, most=MAX_HEAD_SIZE)
    keys.only("attention.value_length", size)
    return {
        "num_hidden_layers": keys.size("block_count", most=MAX_LAYERS),
        "max_position_embeddings": keys.size("context_length"),
        "hidden_size": width,
        "num_attention_heads": heads,
        "head_dim": size,
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
        "attention_bias": has_tensor(stored, ".attn_output.bias"),
    }


def uniform(keys: Fields, stored: Stored) -> Config:
    """The config of a model whose attention layers all have one shape."""
    config = shared_sizes(keys, stored)
    return config | {
        "num_key_value_heads": keys.size(KV_HEADS, config["num_attention_heads"]),
        "rope_parameters": main_rope(keys, stored),
    }


def dense(keys: Fields, stored: Stored) -> Config:
    config = uniform(keys, stored)
    keys.only("rope.dimension_count", config["head_dim"])
    return config | {"intermediate_size": keys.size("feed_forward_length")}


def rotary_share(keys: Fields, size: int) -> float:
    """The half keeps its product with the head's size from rounding down."""
    return (keys.size("rope.dimension_count", size, most=size) + 0.5) / size


def layer_types(keys: Fields, recurrent: str) -> list[str]:
    """A layer of the `recurrent` kind has no key-value heads. The key is left with the others' number."""
    kv_heads = keys.sizes(KV_HEADS, keys.size("block_count", most=MAX_LAYERS), least=0)
    keys.ignore(KV_HEADS)
    keys.assume(**{KV_HEADS: max(kv_heads) or None})
    return [FULL if each else recurrent for each in kv_heads]


def windows(keys: Fields, layers: int, period: int, rope: Config, theta: float) -> Config:
    """`rope` is the full layers'. `period` and the other layers' `theta` are defaults."""
    window, pattern = keys.size("attention.sliding_window", 0, least=0), "attention.sliding_window_pattern"
    slides = marks(keys, pattern, layers, period if keys.is_list(pattern) else keys.size(pattern, period))
    return {
        "sliding_window": window or None,
        "layer_types": [SLIDING if window and each else FULL for each in slides],
        "rope_parameters": {FULL: rope, SLIDING: {"rope_theta": keys.number("rope.freq_base_swa", theta)}},
    }


def marks(keys: Fields, name: str, layers: int, period: int) -> list[bool]:
    """A flag for each layer: the file's list, or else true for all but the last layer of each period."""
    usual = [(layer + 1) % period > 0 for layer in range(layers)]
    return keys.listed(name, [False, True], usual) if keys.is_list(name) else usual


def experts(keys: Fields, chosen: str = "num_experts_per_tok") -> Config:
    count = keys.size("expert_count", most=MAX_EXPERTS)
    return {
        "num_experts": count,
        chosen: keys.size("expert_used_count", most=count),
        "moe_intermediate_size": keys.size("expert_feed_forward_length"),
    }


def main_rope(keys: Fields, stored: Stored) -> Config:
    kind = keys.choice("rope.scaling.type", ["none", "linear", "yarn"], "linear")
    factor = keys.number("rope.scaling.factor", keys.number("rope.scale_linear", 1))
    rope: Config = {
        "rope_type": "default" if kind == "none" else kind,
        "factor": factor,
        "rope_theta": keys.number("rope.freq_base", 1e4),
        "original_max_position_embeddings": keys.optional_size("rope.scaling.original_context_length"),
    }
    if kind == "yarn":
        rope["beta_fast"] = keys.number("rope.scaling.yarn_beta_fast", 32)
        rope["beta_slow"] = keys.number("rope.scaling.yarn_beta_slow", 1)
    if ROPE_DIVISORS in stored:
        rope["frequency_divisors"] = rope_divisors(keys, stored, ROPE_DIVISORS)
    return rope


def rope_divisors(keys: Fields, stored: Stored, name: str) -> Any:
    divisors = stored.get(name)
    if divisors is None or divisors.dtype != "F32" or divisors.nbytes > 2 * MAX_HEAD_SIZE:
        raise ForerunError(f"{name} in {keys.source} is damaged; download the model again.")
    return floats(divisors).tolist()


def has_tensor(stored: Stored, ending: str) -> bool:
    return any(name.endswith(ending) for name in stored)
