"""Gemma 4. To Gemma 3 it adds KV-sharing layers, an input for each layer, and experts."""

import math
from dataclasses import replace

from forerun.errors import ForerunError
from forerun.models import graph as op
from forerun.models.attention import FULL, MAX_HEAD_SIZE, SLIDING, Attention
from forerun.models.derived import computed
from forerun.models.families.gemma3 import attend, read_parts, rejoin
from forerun.models.fields import Fields, Tensors
from forerun.models.net import Mixture, Net
from forerun.models.rope import scaled_rope

_ROPES = {
    SLIDING: {"rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


def gemma4_unified(config: Fields, tensors: Tensors) -> op.Graph:
    config.assume(max_position_embeddings=262_144, sliding_window=1024, hidden_size_per_layer_input=0)
    return gemma4(config, tensors)


def gemma4(config: Fields, tensors: Tensors) -> op.Graph:
    config.assume(vocab_size=262_144, num_hidden_layers=30, rope_parameters=_ROPES)
    config.assume(hidden_size_per_layer_input=256)
    config.only("use_bidirectional_attention", "vision")
    net, attention, inner, cap = read_parts(config, tensors)
    wide = inner * (1 + config.flag("use_double_wide_mlp"))
    mixture = Mixture.read(config, "top_k_experts") if config.flag("enable_moe_block") else None
    if extra := config.size("hidden_size_per_layer_input", 0, least=0):
        config.only("vocab_size_per_layer_input", net.vocab_size)
    config.ignore("vocab_size_per_layer_input", "num_experts", "top_k_experts", "moe_intermediate_size")

    net.embed()
    net.add(op.Scale("stream", math.sqrt(net.width)))
    net.end_layer(-1)
    if extra:
        _layer_inputs(net, extra)
    for layer, each in enumerate(_layers(config, net, attention)):
        at = f"model.layers.{layer}"
        if each.shares_kv_with is not None:
            tensors.ignore(rf"{at}\.self_attn\.[kv]_\w+\.\w+")
        attend(net, layer, each)
        net.mlp(f"{at}.mlp", inner if each.shares_kv_with is None else wide, "branch")
        if mixture is not None:
            _experts(net, at, mixture)
        rejoin(net, f"{at}.post_feedforward_layernorm")
        if extra:
            net.add(
                op.Slice("layer inputs", layer * extra, extra, "input"),
                op.Linear("stream", [net.projection(f"{at}.per_layer_input_gate", extra, net.width, "gate")]),
                op.Activate(net.function, "gate", "gate", times="input"),
                op.Linear("gate", [net.projection(f"{at}.per_layer_projection", net.width, extra, "branch")]),
            )
            rejoin(net, f"{at}.post_per_layer_input_norm")
        net.add(op.Scale("stream", tensors.take(f"{at}.layer_scalar", 1)))
        net.end_layer(layer)
    net.norm("model.norm")
    return net.logits(cap)


def _layers(config: Fields, net: Net, attention: Attention) -> list[Attention]:
    usual = [SLIDING if (layer + 1) % 6 else FULL for layer in range(net.layers)]
    kinds = [*config.listed("layer_types", [FULL, SLIDING], usual)[:-1], FULL]
    window, same = config.size("sliding_window", 512), config.flag("attention_k_eq_v")
    shared = net.layers - config.size("num_kv_shared_layers", 0, least=0, most=net.layers - 1)
    kv_layers = {kind: layer for layer, kind in enumerate(kinds[:shared])}
    if kv_layers.keys() != set(kinds):
        raise ForerunError(f"num_kv_shared_layers in {config.source} leaves some layers no keys to share.")

    # The older spelling gives the full layers' sizes, and the newer each layer's that differ.
    sizes = dict.fromkeys((FULL, SLIDING), (attention.size, attention.kv_heads))
    size, kv_heads = config.size("global_head_dim", 512), config.optional_size("num_global_key_value_heads")
    if "per_layer_config" not in config:
        sizes[FULL] = size, kv_heads if same and kv_heads else attention.kv_heads
    overrides, ropes = config.numbered("per_layer_config"), config.group("rope_parameters")
    layers = []
    for layer, kind in enumerate(kinds):
        own = overrides.get(layer, Fields({}))
        size = own.size("head_dim", sizes[kind][0], most=MAX_HEAD_SIZE)
        kv_heads = own.size("num_key_value_heads", sizes[kind][1])
        own.refuse_rest()
        layers.append(
            replace(
                attention,
                size=size,
                kv_heads=kv_heads,
                rope=scaled_rope(ropes.group(kind), size, net.context_length, 1e4),
                window=window if kind == SLIDING else None,
                scale=1,
                values_normed=True,
                values_are_keys=same and kind == FULL,
                shares_kv_with=kv_layers[kind] if layer >= shared else None,
            )
        )
    return layers


def _layer_inputs(net: Net, size: int) -> None:
    width = net.layers * size
    net.add(
        op.Linear("stream", [net.projection("model.per_layer_model_projection", width, net.width, "mixed")]),
        op.Scale("mixed", 1 / math.sqrt(net.width)),
    )
    net.norm("model.per_layer_projection_norm", "mixed", "mixed", size)
    net.add(
        op.Embed(
            net.tensors.take("model.embed_tokens_per_layer.weight", net.vocab_size, width), "layer inputs"
        ),
        op.Scale("layer inputs", math.sqrt(size)),
        op.Add("mixed", "layer inputs"),
        op.Scale("layer inputs", 1 / math.sqrt(2)),
    )


def _experts(net: Net, at: str, mixture: Mixture) -> None:
    """Beside the dense MLP, whose output lies in the branch."""
    net.norm(f"{at}.post_feedforward_layernorm_1", "branch", "branch")
    gain = computed(
        net.tensors.take(f"{at}.router.scale", net.width), lambda gain: gain / math.sqrt(net.width)
    )
    net.add(op.Norm("stream", gain, net.epsilon, "normed"))
    net.router(f"{at}.router.proj", mixture)
    net.norm(f"{at}.pre_feedforward_layernorm_2")
    scales = net.tensors.take(f"{at}.router.per_expert_scale", mixture.count)
    net.experts(f"{at}.experts", mixture, "routed", scales)
    net.norm(f"{at}.post_feedforward_layernorm_2", "routed", "routed")
    net.add(op.Add("routed", "branch"))
