"""The keys of LFM2 and 2.5."""

from forerun.models.fields import Fields
from forerun.models.gguf.configs.keys import Config, Stored, dense, experts, has_tensor, layer_types

_SIGMOID = 2  # among the gating functions of experts


def lfm2(keys: Fields, stored: Stored, *, sparse: bool = False) -> Config:
    keys.ignore("attention.layer_norm_epsilon")
    config = {"layer_types": layer_types(keys, "conv"), **dense(keys, stored)}
    config |= {"norm_eps": config.pop("rms_norm_eps"), "conv_L_cache": keys.size("shortconv.l_cache")}
    config["conv_bias"] = has_tensor(stored, ".shortconv.conv.bias")
    if not sparse:
        return config | {"block_auto_adjust_ff_dim": False}
    keys.only("expert_gating_func", _SIGMOID)
    return config | experts(keys) | {
        "num_dense_layers": keys.size("leading_dense_block_count", 0, least=0),
        "use_expert_bias": has_tensor(stored, ".exp_probs_b.bias"),
    }  # fmt: skip
