"""The keys of OLMo 2 and 3."""

from forerun.models.fields import Fields
from forerun.models.gguf.configs.keys import Config, Stored, dense, windows


def olmo(keys: Fields, stored: Stored) -> Config:
    """OLMo 3, which is OLMo 2 if no layer has a window."""
    config = dense(keys, stored)
    rope = config["rope_parameters"]
    # The first is the older converters'. It holds the whole gain too, which llama.cpp then applies twice.
    for gain in ("rope.scaling.attn_factor", "rope.scaling.yarn_attn_factor"):
        if rope["rope_type"] == "yarn" and gain in keys:
            rope["attention_factor"] = keys.number(gain)
    return config | windows(keys, config["num_hidden_layers"], 4, rope, rope["rope_theta"])
