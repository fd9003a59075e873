"""Qwen2 and 2.5, Qwen3 and its mixture of experts."""

from dataclasses import replace

from forerun.models import graph as op
from forerun.models.attention import Attention, with_windows
from forerun.models.families.llama import dense, read_parts, stack
from forerun.models.fields import Fields, Tensors
from forerun.models.net import Mixture, Net


def qwen2(config: Fields, tensors: Tensors) -> op.Graph:
    config.assume(max_position_embeddings=32_768, num_key_value_heads=32)
    config.only("use_mrope", False)
    net, attention = read_parts(config, tensors)
    return stack(net, _layers(config, net, replace(attention, bias=True, out_bias=False)), dense(config, net))


def qwen3(config: Fields, tensors: Tensors) -> op.Graph:
    config.assume(max_position_embeddings=32_768, num_key_value_heads=32, head_dim=128)
    net, attention = read_parts(config, tensors)
    return stack(net, _layers(config, net, replace(attention, normed=True)), dense(config, net))


def qwen3_moe(config: Fields, tensors: Tensors) -> op.Graph:
    config.assume(max_position_embeddings=32_768, num_key_value_heads=4)
    config.ignore("max_window_layers")  # here a window holds for every layer
    config.only("shared_expert_intermediate_size", 0)
    config.only("qkv_bias", False)
    config.only("use_qk_norm", True)
    net, attention = read_parts(config, tensors)
    mixture, plain = Mixture.read(config, normalize=config.flag("norm_topk_prob")), dense(config, net)
    step, exempt = config.size("decoder_sparse_step", 1), config.listed("mlp_only_layers", range(net.layers))

    def mlp(layer: int) -> None:
        if layer in exempt or (layer + 1) % step:
            plain(layer)
        else:
            routed(net, f"{net.root}.{layer}.mlp", mixture)

    return stack(net, _layers(config, net, replace(attention, normed=True), first=0), mlp)


def routed(net: Net, at: str, mixture: Mixture) -> None:
    net.router(f"{at}.gate", mixture)
    net.experts(f"{at}.experts", mixture, "branch")
    net.add(op.Add("branch", "stream"))


def _layers(config: Fields, net: Net, attention: Attention, first: int = 28) -> list[Attention]:
    config.assume(sliding_window=4096)
    # Only a longer context needs dual chunk attention.
    trained = config.group("dual_chunk_attention_config").size(
        "original_max_position_embeddings", net.context_length
    )
    net.context_length = min(net.context_length, trained)
    window, first = config.optional_size("sliding_window"), config.size("max_window_layers", first, least=0)
    window = window if config.flag("use_sliding_window") else None
    return with_windows(config, net, attention, window, lambda layer: layer >= first)
