"""The keys of Llama and SmolLM, and of Mistral's models, most of which are converted as Llama."""

from forerun.models.fields import Fields
from forerun.models.gguf.configs.keys import Config, Stored, dense, experts, has_tensor, marks


def llama(keys: Fields, stored: Stored) -> Config:
    return dense(keys, stored) | {"mlp_bias": has_tensor(stored, ".ffn_down.bias")}


def smollm3(keys: Fields, stored: Stored) -> Config:
    config = llama(keys, stored)
    has_rope = marks(keys, "attention.rope_pattern", config["num_hidden_layers"], 4)
    return config | {"no_rope_layers": list(map(int, has_rope))}


def llama_or_mistral(keys: Fields, stored: Stored) -> Config:
    window = keys.size("attention.sliding_window", 0, least=0)
    config = llama(keys, stored) | {"sliding_window": window or None}
    if "expert_count" in keys:
        keys.assume(expert_feed_forward_length=config["intermediate_size"])
        return config | experts(keys) | {"model_type": "mixtral"}
    return config


def mistral3(keys: Fields, stored: Stored) -> Config:
    config = llama_or_mistral(keys, stored)
    rope = config["rope_parameters"]
    if rope["rope_type"] == "yarn" and "rope.scaling.yarn_log_multiplier" in keys:
        rope |= {"mscale": 1, "mscale_all_dim": keys.number("rope.scaling.yarn_log_multiplier")}
    if "attention.temperature_scale" in keys and "model_type" not in config:
        rope["llama_4_scaling_beta"] = keys.number("attention.temperature_scale")
        config["model_type"] = "ministral3"
    return config
