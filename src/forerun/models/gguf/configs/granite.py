"""The keys of Granite 3 and 4."""

from forerun.models.fields import Fields
from forerun.models.gguf.configs.keys import KV_HEADS, Config, Stored, dense, has_tensor, layer_types
from forerun.models.gguf.configs.llama import llama
from forerun.models.net import MAX_EXPERTS


def granite(keys: Fields, stored: Stored, *, sparse: bool = False) -> Config:
    """Granite 4 is converted to these too if it has only attention, and keeps the keys of a hybrid."""
    keys.ignore(
        "ssm.conv_kernel", "ssm.group_count", "ssm.inner_size", "ssm.state_size", "ssm.time_step_rank"
    )
    keys.only("rope.scaling.finetuned", True)
    if keys.is_list(KV_HEADS):
        layer_types(keys, "mamba")
    shared = keys.size("expert_shared_feed_forward_length", 0, least=0)
    config = (dense if sparse else llama)(keys, stored)
    if sparse:
        config |= _mixture(keys) | {"shared_intermediate_size": shared}
    return config | _multipliers(keys, config["head_dim"])


def granite_hybrid(keys: Fields, stored: Stored) -> Config:
    keys.assume(**{"rope.scaling.finetuned": True})
    config = {"layer_types": layer_types(keys, "mamba"), **dense(keys, stored)}
    width, inner = config["hidden_size"], keys.size("ssm.inner_size")
    keys.only("ssm.inner_size", inner // width * width)
    shared = keys.size("expert_shared_feed_forward_length", config["intermediate_size"])
    config |= _mixture(keys) if "expert_count" in keys else {"num_local_experts": 0}
    return config | _multipliers(keys, config["head_dim"]) | {
        "position_embedding_type": "rope" if keys.flag("rope.scaling.finetuned") else "nope",
        "shared_intermediate_size": shared,
        "mamba_conv_bias": has_tensor(stored, ".ssm_conv1d.bias"),
        "mamba_d_conv": keys.size("ssm.conv_kernel"),
        "mamba_d_state": keys.size("ssm.state_size"),
        "mamba_expand": inner // width,
        "mamba_n_groups": keys.size("ssm.group_count"),
        "mamba_n_heads": keys.size("ssm.time_step_rank"),
        "mamba_proj_bias": has_tensor(stored, ".ssm_in.bias"),
    }  # fmt: skip


def _mixture(keys: Fields) -> Config:
    count = keys.size("expert_count", most=MAX_EXPERTS)
    return {"num_local_experts": count, "num_experts_per_tok": keys.size("expert_used_count", most=count)}


def _multipliers(keys: Fields, head_size: int) -> Config:
    return {
        "attention_multiplier": keys.number("attention.scale", head_size**-0.5),
        "embedding_multiplier": keys.number("embedding_scale", 1),
        "residual_multiplier": keys.number("residual_scale", 1),
        "logits_scaling": keys.number("logit_scale"),
    }
