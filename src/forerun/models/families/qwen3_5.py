"""Qwen3.5, dense or with experts. Most of its layers have a gated delta rule in place of attention."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from forerun.errors import ForerunError
from forerun.models import graph as op
from forerun.models.attention import FULL, MAX_HEAD_SIZE, Attention
from forerun.models.derived import filled, rows
from forerun.models.families.llama import Mixer, dense, stack
from forerun.models.families.qwen import routed
from forerun.models.fields import Fields, Tensors
from forerun.models.mamba import decay_rates
from forerun.models.net import Mixture, Net
from forerun.models.rope import read_rope

_LINEAR = "linear_attention"
_L2_EPSILON = 1e-6


@dataclass(frozen=True)
class Parts:
    """What the model's layers are made of, and also its MTP layer."""

    net: Net
    attention: Attention
    mixers: Sequence[Mixer]  # for each layer
    mlp: Callable[[int], None]


def qwen3_5(config: Fields, tensors: Tensors, *, sparse: bool = False) -> op.Graph:
    parts = read_parts(config, tensors, sparse=sparse)
    return stack(parts.net, parts.mixers, parts.mlp)


def read_parts(config: Fields, tensors: Tensors, *, sparse: bool) -> Parts:
    config.assume(max_position_embeddings=32_768, head_dim=256, num_key_value_heads=2 if sparse else 4)
    config.ignore("mamba_ssm_dtype", "mtp_num_hidden_layers", "mtp_use_dedicated_embeddings")
    config.only("attn_output_gate", True)
    config.only("output_gate_type", "swish", "silu")
    config.only("mlp_only_layers", [])
    net = replace(Net.read(config, tensors), gain_offset=1)
    attention = Attention.read(config, net)
    rope = read_rope(config, attention.size, net.context_length, share=0.25)
    attention = replace(attention, rope=rope, normed=True, gated=True)
    mixers: dict[str, Mixer] = {
        FULL: attention,
        _LINEAR: _GatedDelta(
            key_heads=config.size("linear_num_key_heads", 16),
            key_size=config.size("linear_key_head_dim", 128, most=MAX_HEAD_SIZE),
            heads=config.size("linear_num_value_heads", 32),
            size=config.size("linear_value_head_dim", 128, most=MAX_HEAD_SIZE),
            taps=config.size("linear_conv_kernel_dim", 4, least=2),
        ),
    }
    interval = config.size("full_attention_interval", 4)
    usual = [_LINEAR if (layer + 1) % interval else FULL for layer in range(net.layers)]
    kinds = config.listed("layer_types", list(mixers), usual)
    return Parts(
        net, attention, [mixers[kind] for kind in kinds], (_sparse if sparse else dense)(config, net)
    )


def _sparse(config: Fields, net: Net) -> Callable[[int], None]:
    config.ignore("intermediate_size")
    config.only("norm_topk_prob", True)
    mixture, shared = Mixture.read(config), config.size("shared_expert_intermediate_size")

    def mlp(layer: int) -> None:
        at = f"{net.root}.{layer}.mlp"
        routed(net, at, mixture)
        net.mlp(f"{at}.shared_expert", shared, "branch")
        net.add(
            op.Linear("normed", [net.projection(f"{at}.shared_expert_gate", 1, net.width, "share")]),
            op.Activate("sigmoid", "share", "share"),
            op.Add("branch", "stream", times="share"),
        )

    return mlp


@dataclass(frozen=True)
class _GatedDelta:
    key_heads: int
    key_size: int
    heads: int
    size: int
    taps: int

    def __post_init__(self) -> None:
        if self.heads % self.key_heads:
            raise ForerunError("The model's linear_num_key_heads must divide linear_num_value_heads.")

    def write(self, net: Net, layer: int, out: str) -> None:
        at, take, width = f"{net.root}.{layer}.linear_attn", net.tensors.take, net.width
        keys, values = self.key_heads * self.key_size, self.heads * self.size
        parts = {"queries": (0, keys), "keys": (keys, keys), "values": (2 * keys, values)}
        matrix = take(f"{at}.in_proj_qkv.weight", 2 * keys + values, width)
        taps = take(f"{at}.conv1d.weight", 2 * keys + values, 1, self.taps)
        net.add(
            op.Linear("normed", [
                *(op.Projection(rows(matrix, *span), name) for name, span in parts.items()),
                net.projection(f"{at}.in_proj_z", values, width, "delta gate"),
                net.projection(f"{at}.in_proj_a", self.heads, width, "steps"),
                net.projection(f"{at}.in_proj_b", self.heads, width, "strengths"),
            ]),
            op.AddBias("steps", take(f"{at}.dt_bias", self.heads)),
        )  # fmt: skip
        for name, span in parts.items():
            net.add(op.Convolve(name, rows(taps, *span)), op.Activate(net.function, name, name))
        # Keys get a length of one, and queries that over the root of their size.
        for name, gain in (("keys", 1 / math.sqrt(self.key_size)), ("queries", 1 / self.key_size)):
            net.add(op.Norm(name, filled(self.key_size, gain), _L2_EPSILON / self.key_size, name))
        rates = decay_rates(net, at, self.heads)
        net.add(
            op.DeltaRule(
                "queries",
                "keys",
                "values",
                "steps",
                "strengths",
                rates,
                self.key_size,
                "recalled",
                tiled=net.tensors.converted,
            ),
            op.Norm("recalled", take(f"{at}.norm.weight", self.size), net.epsilon, "recalled"),
            op.Activate("silu", "delta gate", "recalled", times="recalled"),
            op.Linear("recalled", [net.projection(f"{at}.out_proj", width, values, out)]),
        )
