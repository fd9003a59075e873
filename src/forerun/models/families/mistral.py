"""Mixtral and Ministral 3. Mistral's older dense models are in llama.py."""

from dataclasses import replace

import numpy as np

from forerun import numerics
from forerun.models import graph as op
from forerun.models.attention import Attention
from forerun.models.derived import Array, Derived
from forerun.models.families.llama import dense, read_parts, stack
from forerun.models.families.qwen import routed
from forerun.models.fields import Fields, Tensors
from forerun.models.net import Mixture, Net
from forerun.models.rope import rope_fields, scaled_rope

_MINISTRAL3_ROPE = {
    "rope_type": "yarn", "rope_theta": 1e6, "factor": 16, "original_max_position_embeddings": 16_384,
    "mscale": 1, "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1,
}  # fmt: skip


def mixtral(config: Fields, tensors: Tensors) -> op.Graph:
    config.assume(max_position_embeddings=131_072, num_key_value_heads=8, rms_norm_eps=1e-5)
    config.assume(
        num_experts=8, num_experts_per_tok=2, moe_intermediate_size=config.size("intermediate_size")
    )
    config.ignore("router_jitter_noise")  # only in training
    config.only("mlp_bias", False)
    net, attention = read_parts(config, tensors, theta=1e6)
    attention = replace(attention, window=config.optional_size("sliding_window"))
    mixture, name = Mixture.read(config), "mlp"
    # transformers 5 and GGUF name the experts as other families do.
    if f"{net.root}.0.mlp.gate.weight" not in tensors:
        mixture, name = replace(mixture, names=("w1", "w3", "w2")), "block_sparse_moe"

    def mlp(layer: int) -> None:
        routed(net, f"{net.root}.{layer}.{name}", mixture)

    return stack(net, [attention] * net.layers, mlp)


def ministral3(config: Fields, tensors: Tensors) -> op.Graph:
    config.assume(max_position_embeddings=262_144, num_key_value_heads=8, head_dim=128, rms_norm_eps=1e-5)
    config.assume(rope_parameters=_MINISTRAL3_ROPE)
    net = Net.read(config, tensors)
    attention, fields = Attention.read(config, net), rope_fields(config)
    fields.ignore("max_position_embeddings")
    beta, period = (
        fields.number("llama_4_scaling_beta", zero=True),
        fields.size("original_max_position_embeddings"),
    )
    rope = scaled_rope(fields, attention.size, net.context_length, config.number("rope_theta", 10_000))
    boosts = _boosts(beta, period, max(net.context_length, rope.reach)) if beta else None
    attention = replace(attention, rope=rope, window=config.optional_size("sliding_window"), boosts=boosts)
    return stack(net, [attention] * net.layers, dense(config, net))


def _boosts(beta: float, period: int, positions: int) -> op.Weight:
    """The attention temperature less one, which steps up after each period of positions."""

    def read() -> Array:
        return (beta * numerics.log(1 + np.arange(positions) // period)).astype(np.float32)[:, None]

    return Derived((positions, 1), 4 * positions, read)
