"""Llama, which includes SmolLM2, and the families that differ from it only in their attention."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Protocol

from forerun.models.attention import Attention, with_windows
from forerun.models.fields import Fields, Tensors
from forerun.models.graph import Graph
from forerun.models.net import Net
from forerun.models.rope import read_rope


class Mixer(Protocol):
    """The part of a layer that sees earlier tokens. It reads "normed", and projects into `out`."""

    def write(self, net: Net, layer: int, out: str, /) -> None: ...


def llama(config: Fields, tensors: Tensors) -> Graph:
    config.assume(max_position_embeddings=2048)
    config.only("rope_interleaved", False)
    config.only("sliding_window")
    net, attention = read_parts(config, tensors)
    return stack(net, [attention] * net.layers, dense(config, net))


def mistral(config: Fields, tensors: Tensors) -> Graph:
    config.assume(max_position_embeddings=131_072, num_key_value_heads=8, sliding_window=4096)
    net, attention = read_parts(config, tensors)
    layers = with_windows(config, net, attention, config.optional_size("sliding_window"), lambda layer: True)
    return stack(net, layers, dense(config, net))


def smollm3(config: Fields, tensors: Tensors) -> Graph:
    config.assume(max_position_embeddings=32_768, num_key_value_heads=4, tie_word_embeddings=True)
    config.ignore("max_window_layers")
    net, attention = read_parts(config, tensors, theta=2e6)
    interval = config.size("no_rope_layer_interval", 4)
    # Despite the field's name, a 1 marks a layer that has RoPE.
    has_rope = config.listed(
        "no_rope_layers", [0, 1], [int((i + 1) % interval > 0) for i in range(net.layers)]
    )
    window, used = config.optional_size("sliding_window"), config.flag("use_sliding_window")
    layers = with_windows(config, net, attention, window, lambda layer: used and not has_rope[layer])
    layers = [
        each if roped else replace(each, rope=None) for each, roped in zip(layers, has_rope, strict=True)
    ]
    return stack(net, layers, dense(config, net))


def read_parts(config: Fields, tensors: Tensors, theta: float = 10_000) -> tuple[Net, Attention]:
    net = Net.read(config, tensors)
    attention = Attention.read(config, net)
    return net, replace(attention, rope=read_rope(config, attention.size, net.context_length, theta))


def dense(config: Fields, net: Net) -> Callable[[int], None]:
    mlp = partial(net.mlp, inner=config.size("intermediate_size"), bias=config.flag("mlp_bias"))
    return lambda layer: mlp(f"{net.root}.{layer}.mlp")


def write_layer(net: Net, layer: int, mixer: Mixer, mlp: Callable[[int], None]) -> None:
    """Adds the mixer's output to the stream, and then the MLP's, with a norm before either."""
    net.norm(f"{net.root}.{layer}.input_layernorm")
    mixer.write(net, layer, "stream")
    net.norm(f"{net.root}.{layer}.post_attention_layernorm")
    mlp(layer)


def stack(net: Net, mixers: Sequence[Mixer], mlp: Callable[[int], None]) -> Graph:
    net.embed()
    net.end_layer(-1)
    for layer, mixer in enumerate(mixers):
        write_layer(net, layer, mixer, mlp)
        net.end_layer(layer)
    net.norm("model.norm")
    return net.logits()
