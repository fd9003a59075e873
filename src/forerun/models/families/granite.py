"""Granite 3 and 4, dense or with experts. It is Llama with four constant multipliers."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from forerun.models import graph as op
from forerun.models.attention import FULL, Attention
from forerun.models.families import llama
from forerun.models.fields import Fields, Tensors
from forerun.models.mamba import MAMBA_FIELDS, Mamba
from forerun.models.net import MAX_EXPERTS, Mixture, Net

_MAMBA = ("mamba", "linear_attention")  # the older and the newer name of that kind of layer


def granite(config: Fields, tensors: Tensors) -> op.Graph:
    net, attention = _read_parts(config, tensors)
    inner, bias = config.size("intermediate_size"), config.flag("mlp_bias")

    def mlp(at: str) -> None:
        net.mlp(f"{at}.mlp", inner, "branch", bias)

    return _stack(config, net, [attention] * net.layers, mlp)


def granite_moe(config: Fields, tensors: Tensors, *, shared: bool = False) -> op.Graph:
    net, attention = _read_parts(config, tensors)
    inner = config.size("shared_intermediate_size", 0, least=0) if shared else 0
    return _stack(config, net, [attention] * net.layers, _sparse(config, net, inner))


def granite_hybrid(config: Fields, tensors: Tensors) -> op.Graph:
    """Granite 4. A layer has attention or Mamba-2, and then a shared MLP, perhaps with experts beside it."""
    config.ignore("init_method")
    config.only("normalization_function", "rmsnorm")
    net, attention = _read_parts(config, tensors)
    if config.choice("position_embedding_type", ["rope", "nope"], "nope") == "nope":
        attention = replace(attention, rope=None)
    mixers: dict[str, llama.Mixer] = dict.fromkeys(("attention", FULL), attention)
    kinds = config.listed("layer_types", [*mixers, *_MAMBA], ["mamba"] * net.layers)
    if any(kind in _MAMBA for kind in kinds):
        mixers |= dict.fromkeys(_MAMBA, Mamba.read(config, net))
    config.ignore(*MAMBA_FIELDS)
    mlp = _sparse(config, net, config.size("shared_intermediate_size", 1024))
    return _stack(config, net, [mixers[kind] for kind in kinds], mlp)


def _read_parts(config: Fields, tensors: Tensors) -> tuple[Net, Attention]:
    config.assume(max_position_embeddings=2048)
    net, attention = llama.read_parts(config, tensors)
    return net, replace(attention, scale=config.number("attention_multiplier", 1))


def _stack(config: Fields, net: Net, mixers: Sequence[llama.Mixer], mlp: Callable[[str], None]) -> op.Graph:
    rejoin = op.Scale("branch", config.number("residual_multiplier", 1)), op.Add("branch", "stream")
    net.embed()
    net.add(op.Scale("stream", config.number("embedding_multiplier", 1)))
    net.end_layer(-1)
    for layer, mixer in enumerate(mixers):
        at = f"{net.root}.{layer}"
        net.norm(f"{at}.input_layernorm")
        mixer.write(net, layer, "branch")
        net.add(*rejoin)
        net.norm(f"{at}.post_attention_layernorm")
        mlp(at)
        net.add(*rejoin)
        net.end_layer(layer)
    net.norm("model.norm")
    return net.logits(scale=1 / config.number("logits_scaling", 1))


def _sparse(config: Fields, net: Net, shared: int) -> Callable[[str], None]:
    """The experts plus a shared MLP of this width. A model may lack either."""
    config.ignore("output_router_logits", "router_aux_loss_coef")
    if not (count := config.size("num_local_experts", 8, least=0 if shared else 1, most=MAX_EXPERTS)):
        config.ignore("num_experts_per_tok", "intermediate_size")
        return lambda at: _shared_mlp(net, at, shared, "branch")
    mixture = Mixture(
        count, config.size("num_experts_per_tok", 2, most=count), config.size("intermediate_size")
    )

    def mlp(at: str) -> None:
        _experts(net, f"{at}.block_sparse_moe", mixture)
        if shared:
            _shared_mlp(net, at, shared, "shared")
            net.add(op.Add("shared", "branch"))

    return mlp


def _experts(net: Net, at: str, mixture: Mixture) -> None:
    """Published checkpoints have older names than transformers' own."""
    router, stacks = f"{at}.router", None
    if f"{router}.weight" not in net.tensors:
        router, stacks = f"{router}.layer", (f"{at}.input_linear.weight", f"{at}.output_linear.weight")
    net.router(router, mixture)
    net.experts(f"{at}.experts", mixture, "branch", stacks=stacks)


def _shared_mlp(net: Net, at: str, inner: int, out: str) -> None:
    at = f"{at}.shared_mlp"
    if net.tensors.converted:
        net.mlp(at, inner, out)
    else:
        gate, up = net.fused(f"{at}.input_linear", {"gate": inner, "up": inner})
        net.gated(gate, up, net.projection(f"{at}.output_linear", net.width, inner, out))
