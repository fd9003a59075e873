"""The keys of Qwen's mixtures and hybrids. Its other models have only the shared ones."""

from forerun.models.attention import FULL
from forerun.models.fields import Fields
from forerun.models.gguf.configs.keys import Config, Stored, dense, experts, marks, rotary_share, uniform


def qwen3_moe(keys: Fields, stored: Stored) -> Config:
    return dense(keys, stored) | experts(keys) | {"norm_topk_prob": True}


def qwen3_5(keys: Fields, stored: Stored, *, sparse: bool = False) -> Config:
    config = uniform(keys, stored)
    keys.ignore("rope.dimension_sections")  # text has one position for all the axes
    blocks, size, heads = config["num_hidden_layers"], config["head_dim"], keys.size("ssm.time_step_rank")
    layers = blocks - keys.size("nextn_predict_layers", 0, least=0, most=blocks - 1)
    recurrent = marks(keys, "attention.recurrent_layers", blocks, keys.size("full_attention_interval", 4))
    if sparse:
        keys.ignore("feed_forward_length")
        config |= experts(keys)
        config["shared_expert_intermediate_size"] = keys.size("expert_shared_feed_forward_length")
    else:
        config["intermediate_size"] = keys.size("feed_forward_length")
    return config | {
        "num_hidden_layers": layers,
        "mtp_num_hidden_layers": blocks - layers,
        "layer_types": ["linear_attention" if each else FULL for each in recurrent[:layers]],
        "partial_rotary_factor": rotary_share(keys, size),
        "linear_num_key_heads": keys.size("ssm.group_count"),
        "linear_key_head_dim": keys.size("ssm.state_size"),
        "linear_num_value_heads": heads,
        "linear_value_head_dim": keys.size("ssm.inner_size") // heads,
        "linear_conv_kernel_dim": keys.size("ssm.conv_kernel"),
    }
