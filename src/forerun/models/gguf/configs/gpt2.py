"""GPT-2's keys."""

from forerun.models.fields import Fields
from forerun.models.gguf.configs.keys import Config, Stored
from forerun.models.net import MAX_LAYERS


def gpt2(keys: Fields, stored: Stored) -> Config:
    keys.only("attention.head_count_kv", heads := keys.size("attention.head_count"))
    return {
        "n_layer": keys.size("block_count", most=MAX_LAYERS),
        "n_positions": keys.size("context_length"),
        "n_embd": keys.size("embedding_length"),
        "n_inner": keys.size("feed_forward_length"),
        "n_head": heads,
        "layer_norm_epsilon": keys.number("attention.layer_norm_epsilon"),
    }
