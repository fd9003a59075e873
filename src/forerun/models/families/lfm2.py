"""LFM2 and 2.5, dense or with experts. Most layers have a short convolution in place of attention."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from forerun.models import graph as op
from forerun.models.attention import FULL, Attention
from forerun.models.derived import filled
from forerun.models.families.llama import Mixer, stack
from forerun.models.fields import Fields, Tensors
from forerun.models.net import Mixture, Net
from forerun.models.rope import read_rope

_SPELLING = {
    "input_layernorm": "operator_norm", "post_attention_layernorm": "ffn_norm",
    "model.norm": "model.embedding_norm", ".mlp.": ".feed_forward.",
    "gate_proj.weight": "w1.weight", "up_proj.weight": "w3.weight", "down_proj.weight": "w2.weight",
    "o_proj": "out_proj", "q_norm": "q_layernorm", "k_norm": "k_layernorm",
}  # fmt: skip
# These served training, or repeat a field that transformers reads.
_INERT = (
    "block_dim", "block_mlp_init_scale", "block_norm_eps", "block_out_init_scale", "block_use_xavier_init",
    "conv_dim", "conv_dim_out", "conv_use_xavier_init", "num_heads",
)  # fmt: skip


def lfm2(config: Fields, tensors: Tensors, *, sparse: bool = False) -> op.Graph:
    config.assume(max_position_embeddings=128_000, num_key_value_heads=8, tie_word_embeddings=True)
    config.ignore(*_INERT)
    config.only("attention_bias", False)
    config.only("block_use_swiglu", True)
    config.only("use_pos_enc", True)
    tensors.spell(_SPELLING)
    net = replace(Net.read(config, tensors, "silu"), epsilon=config.number("norm_eps", 1e-5))
    if "tie_embedding" in config:
        net.tied = config.flag("tie_embedding")
    attention = Attention.read(config, net)
    mixers: dict[str, Mixer] = {
        FULL: replace(
            attention, rope=read_rope(config, attention.size, net.context_length, 1e6), normed=True
        ),
        "conv": _ShortConvolution(config.size("conv_L_cache", 3, least=2), config.flag("conv_bias")),
    }
    layers = range(net.layers)
    attending = config.listed("full_attn_idxs", layers) if "full_attn_idxs" in config else layers
    kinds = config.listed("layer_types", list(mixers), [FULL if i in attending else "conv" for i in layers])
    return stack(net, [mixers[kind] for kind in kinds], (_sparse if sparse else _dense)(config, net))


def _dense(config: Fields, net: Net) -> Callable[[int], None]:
    config.assume(block_auto_adjust_ff_dim=True)
    inner = config.size("block_ff_dim", config.size("intermediate_size", 12_288))
    factor, multiple = config.number("block_ffn_dim_multiplier", 1), config.size("block_multiple_of", 256)
    if config.flag("block_auto_adjust_ff_dim"):
        inner = -(-int(factor * (2 * inner // 3)) // multiple) * multiple
    return lambda layer: net.mlp(f"{net.root}.{layer}.mlp", inner)


def _sparse(config: Fields, net: Net) -> Callable[[int], None]:
    config.assume(use_expert_bias=True)
    config.only("norm_topk_prob", True)
    mixture, inner = Mixture.read(config), config.size("intermediate_size")
    dense_layers, biased = config.size("num_dense_layers", 2, least=0), config.flag("use_expert_bias")
    scales = filled(mixture.count, config.number("routed_scaling_factor", 1))

    def mlp(layer: int) -> None:
        at = f"{net.root}.{layer}.mlp"
        if layer < dense_layers:
            net.mlp(at, inner)
            return
        bias = net.tensors.take(f"{at}.expert_bias", mixture.count) if biased else filled(mixture.count, 0)
        net.router(f"{at}.gate", mixture)
        net.add(op.ChooseBySigmoid("scores", bias, mixture.chosen))
        net.experts(f"{at}.experts", mixture, "branch", scales)
        net.add(op.Add("branch", "stream"))

    return mlp


@dataclass(frozen=True)
class _ShortConvolution:
    """It has a gate before it and a gate after it."""

    taps: int
    bias: bool

    def write(self, net: Net, layer: int, out: str) -> None:
        at, width = f"{net.root}.{layer}.conv", net.width
        parts = dict.fromkeys(("gate before", "gate after", "convolved"), width)
        net.add(
            op.Linear("normed", net.fused(f"{at}.in_proj", parts, self.bias)),
            op.Multiply("convolved", "gate before"),
        )
        net.convolve(f"{at}.conv", "convolved", width, self.taps, self.bias)
        net.add(
            op.Multiply("convolved", "gate after"),
            op.Linear("convolved", [net.projection(f"{at}.out_proj", width, width, out, self.bias)]),
        )
