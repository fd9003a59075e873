"""gpt-oss: attention with sinks, and experts with biases and a clamped gate."""

from dataclasses import replace
from operator import itemgetter

from forerun.models import graph as op
from forerun.models.attention import with_windows
from forerun.models.derived import filled, part
from forerun.models.families.llama import read_parts, stack
from forerun.models.fields import Fields, Tensors
from forerun.models.mxfp4 import mxfp4_experts
from forerun.models.net import Mixture, Net

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


def gpt_oss(config: Fields, tensors: Tensors) -> op.Graph:
    config.assume(max_position_embeddings=131_072, num_key_value_heads=8, head_dim=64, sliding_window=128)
    config.assume(rms_norm_eps=1e-5, attention_bias=True, num_experts_per_tok=4, rope_parameters=_YARN)
    config.assume(moe_intermediate_size=config.size("intermediate_size"))
    config.ignore("experts_per_token", "initial_context_length")  # OpenAI's own names for two of the above
    config.only("hidden_act", "silu")
    if packed := bool(quantization := config.group("quantization_config")):
        quantization.choice("quant_method", ["mxfp4"], None)
    net, attention = read_parts(config, tensors, theta=150_000)
    mixture = Mixture.read(config)
    limit, slope = config.number("swiglu_limit", 7), config.number("swiglu_alpha", 1.702)

    def mlp(layer: int) -> None:
        at = f"{net.root}.{layer}.mlp"
        net.router(f"{at}.router", mixture, bias=True)
        routing = "scores", mixture.chosen, True, filled(mixture.count)
        gates, ups, downs = _matrices(net, f"{at}.experts", mixture, packed)
        biases = _biases(net, f"{at}.experts", mixture)
        net.add(
            op.Experts("normed", *routing, "sigmoid", gates, ups, downs, "branch", *biases, limit, slope),
            op.Add("branch", "stream"),
        )

    window, attention = config.optional_size("sliding_window"), replace(attention, sinks=True)
    return stack(net, with_windows(config, net, attention, window, lambda layer: layer % 2 == 0), mlp)


def _matrices(net: Net, at: str, mixture: Mixture, packed: bool) -> list[list[op.Weight]]:
    """The gates, the ups and the downs. A checkpoint interleaves the rows of a gate and an up."""
    take, count, inner, width = net.tensors.take, mixture.count, mixture.inner, net.width
    if net.tensors.converted:
        shapes = {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
        return [
            [take(f"{at}.{i}.{name}_proj.weight", *shapes[name]) for i in range(count)] for name in shapes
        ]

    def split(name: str, outputs: int, inputs: int, turns: int) -> list[list[op.Weight]]:
        if packed and name not in net.tensors:
            return mxfp4_experts(net.tensors, name, (count, turns * outputs, inputs), turns)
        transposed = take(name, count, inputs, turns * outputs)

        def matrix(expert: int, turn: int) -> op.Weight:
            return part(transposed, (outputs, inputs), lambda array: array[expert].T[turn::turns])

        return [[matrix(expert, turn) for expert in range(count)] for turn in range(turns)]

    return split(f"{at}.gate_up_proj", inner, width, 2) + split(f"{at}.down_proj", width, inner, 1)


def _biases(net: Net, at: str, mixture: Mixture) -> tuple[op.Weight, op.Weight, op.Weight]:
    def flat(name: str, outputs: int, turn: int = 0, turns: int = 1) -> op.Weight:
        stored = net.tensors.take(f"{at}.{name}_proj_bias", mixture.count, turns * outputs)
        return part(stored, (mixture.count * outputs,), itemgetter((..., slice(turn, None, turns))))

    inner, down = mixture.inner, flat("down", net.width)
    if net.tensors.converted:
        return flat("gate", inner), flat("up", inner), down
    return flat("gate_up", inner, 0, 2), flat("gate_up", inner, 1, 2), down
