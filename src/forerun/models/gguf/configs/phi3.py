"""The keys of Phi-3 and Phi-4."""

from forerun.models.fields import Fields
from forerun.models.gguf.configs.keys import LONGROPE, Config, Stored, rope_divisors, rotary_share, uniform


def phi3(keys: Fields, stored: Stored) -> Config:
    config = uniform(keys, stored)
    context, rope = config["max_position_embeddings"], config["rope_parameters"]
    if LONGROPE["long_factor"] in stored and rope["factor"] == 1:
        rope |= {name: rope_divisors(keys, stored, tensor) for name, tensor in LONGROPE.items()}
        rope |= {"rope_type": "longrope", "attention_factor": keys.number("rope.scaling.attn_factor", 1)}
    # The first files left out the window that the models with a context of 4,096 have.
    window = keys.size("attention.sliding_window", 2047 if context == 4096 else 0, least=0)
    return config | {
        "intermediate_size": keys.size("feed_forward_length"),
        "original_max_position_embeddings": rope["original_max_position_embeddings"],
        "partial_rotary_factor": rotary_share(keys, config["head_dim"]),
        "sliding_window": window or None,
    }
