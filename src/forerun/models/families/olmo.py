"""OLMo 2 and 3. Each half of a layer has a norm after it, and none before it."""

from collections.abc import Sequence
from dataclasses import replace

from forerun.models import graph as op
from forerun.models.attention import FULL, SLIDING, Attention, with_windows
from forerun.models.families.gemma3 import rejoin
from forerun.models.families.llama import read_parts
from forerun.models.fields import Fields, Tensors
from forerun.models.net import Net
from forerun.models.rope import scaled_rope

_DEFAULTS = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-5}


def olmo2(config: Fields, tensors: Tensors) -> op.Graph:
    config.assume(**_DEFAULTS)
    net, attention = read_parts(config, tensors)
    return _stack(config, net, [attention] * net.layers)


def olmo3(config: Fields, tensors: Tensors) -> op.Graph:
    """Three layers in four see only a window, and RoPE is scaled only in the others."""
    config.assume(**_DEFAULTS, sliding_window=4096)
    net = Net.read(config, tensors)
    attention, ropes = Attention.read(config, net), config.group("rope_parameters")
    shape = attention.size, net.context_length, ropes.number("rope_theta", config.number("rope_theta", 5e5))
    near, full = scaled_rope(ropes.group(SLIDING), *shape), ropes.group(FULL)
    # transformers 5.0 saved one set of parameters, which is the full layers'.
    far = scaled_rope((full | config.group("rope_scaling")) or ropes, *shape)
    window = config.optional_size("sliding_window")
    layers = with_windows(config, net, attention, window, lambda layer: (layer + 1) % 4 > 0)
    return _stack(config, net, [replace(each, rope=near if each.window else far) for each in layers])


def _stack(config: Fields, net: Net, layers: Sequence[Attention]) -> op.Graph:
    inner, copy = config.size("intermediate_size"), op.Slice("stream", 0, net.width, "normed")
    net.embed()
    net.end_layer(-1)
    for layer, attention in enumerate(layers):
        at = f"{net.root}.{layer}"
        net.add(copy)
        replace(attention, normed_whole=True).write(net, layer, "branch")
        rejoin(net, f"{at}.post_attention_layernorm")
        net.add(copy)
        net.mlp(f"{at}.mlp", inner, "branch")
        rejoin(net, f"{at}.post_feedforward_layernorm")
        net.end_layer(layer)
    net.norm("model.norm")
    return net.logits()
