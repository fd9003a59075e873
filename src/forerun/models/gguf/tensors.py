"""From a file's tensors to those that the families take. Rows are picked and moved, and no value changes."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from forerun.models.derived import reshaped, rows, unstacked
from forerun.models.gguf.configs.keys import LONGROPE, ROPE_DIVISORS, Stored
from forerun.models.graph import Weight
from forerun.models.rope import pairs_apart

# Whole names, or what comes before ".weight" and ".bias". A name with a leading dot lies within a layer.
_USUAL = {
    "token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head",
    ".attn_norm": "input_layernorm", ".ffn_norm": "post_attention_layernorm",
    ".attn_q": "self_attn.q_proj", ".attn_k": "self_attn.k_proj", ".attn_v": "self_attn.v_proj",
    ".attn_q_norm": "self_attn.q_norm", ".attn_k_norm": "self_attn.k_norm",
    ".attn_output": "self_attn.o_proj",
    ".ffn_gate": "mlp.gate_proj", ".ffn_up": "mlp.up_proj", ".ffn_down": "mlp.down_proj",
    ".ffn_gate_inp": "mlp.gate", ".experts": "mlp.experts",
}  # fmt: skip
_QWEN3_5 = _USUAL | {
    ".post_attention_norm": "post_attention_layernorm",
    ".attn_qkv": "linear_attn.in_proj_qkv", ".attn_gate": "linear_attn.in_proj_z",
    ".ssm_alpha": "linear_attn.in_proj_a", ".ssm_beta": "linear_attn.in_proj_b",
    ".ssm_a": "linear_attn.A_log", ".ssm_dt.bias": "linear_attn.dt_bias",
    ".ssm_conv1d": "linear_attn.conv1d", ".ssm_norm": "linear_attn.norm", ".ssm_out": "linear_attn.out_proj",
    ".ffn_gate_shexp": "mlp.shared_expert.gate_proj", ".ffn_up_shexp": "mlp.shared_expert.up_proj",
    ".ffn_down_shexp": "mlp.shared_expert.down_proj", ".ffn_gate_inp_shexp": "mlp.shared_expert_gate",
}  # fmt: skip
_LFM2 = _USUAL | {
    "token_embd_norm": "model.norm", ".shortconv": "conv", ".exp_probs_b.bias": "mlp.expert_bias",
}  # fmt: skip
_MTP = {
    ".nextn.eh_proj.weight": "mtp.fc.weight", ".nextn.shared_head_norm.weight": "mtp.norm.weight",
    ".nextn.enorm.weight": "mtp.pre_fc_norm_embedding.weight",
    ".nextn.hnorm.weight": "mtp.pre_fc_norm_hidden.weight",
    ".nextn.embed_tokens.weight": "mtp.embed_tokens.weight",
    ".nextn.shared_head_head.weight": "mtp.lm_head.weight",
}  # fmt: skip
_GEMMA = _USUAL | {
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
    ".post_attention_norm": "post_attention_layernorm", ".ffn_norm": "pre_feedforward_layernorm",
    ".post_ffw_norm": "post_feedforward_layernorm", ".pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    ".post_ffw_norm_1": "post_feedforward_layernorm_1", ".post_ffw_norm_2": "post_feedforward_layernorm_2",
    ".inp_gate": "per_layer_input_gate", ".proj": "per_layer_projection",
    ".post_norm": "post_per_layer_input_norm", ".layer_output_scale.weight": "layer_scalar",
    ".ffn_gate_inp": "router.proj", ".ffn_gate_inp.scale": "router.scale",
    ".ffn_down_exps.scale": "router.per_expert_scale", ".experts": "experts",
}  # fmt: skip
_GRANITE = _USUAL | {
    ".ffn_gate_inp": "block_sparse_moe.router", ".experts": "block_sparse_moe.experts",
    ".ffn_gate_shexp": "shared_mlp.gate_proj", ".ffn_up_shexp": "shared_mlp.up_proj",
    ".ffn_down_shexp": "shared_mlp.down_proj",
}  # fmt: skip
_GRANITE_HYBRID = _GRANITE | {
    ".ffn_gate": "shared_mlp.gate_proj", ".ffn_up": "shared_mlp.up_proj", ".ffn_down": "shared_mlp.down_proj",
    ".ssm_in": "mamba.in_proj", ".ssm_conv1d": "mamba.conv1d", ".ssm_dt.bias": "mamba.dt_bias",
    ".ssm_a": "mamba.A_log", ".ssm_d": "mamba.D", ".ssm_norm": "mamba.norm", ".ssm_out": "mamba.out_proj",
}  # fmt: skip
_GPT2 = {
    "token_embd": "wte", "position_embd": "wpe", "output_norm": "ln_f", "output": "lm_head",
    ".attn_norm": "ln_1", ".attn_qkv": "attn.c_attn", ".attn_output": "attn.c_proj",
    ".ffn_norm": "ln_2", ".ffn_up": "mlp.c_fc", ".ffn_down": "mlp.c_proj",
}  # fmt: skip
_GPT_OSS = _USUAL | {
    ".post_attention_norm": "post_attention_layernorm", ".attn_sinks.weight": "self_attn.sinks",
    ".ffn_gate_inp": "mlp.router",
    **{f".ffn_{name}_exps.bias": f"mlp.experts.{name}_proj_bias" for name in ("gate", "up", "down")},
}  # fmt: skip
_NAMES = {
    "gpt_oss": _GPT_OSS,
    "gemma3_text": _GEMMA, "gemma4_text": _GEMMA, "gpt2": _GPT2,
    "granitemoeshared": _GRANITE, "olmo3": _GEMMA,
    "qwen3_5_moe_text": _QWEN3_5, "qwen3_5_text": _QWEN3_5,
    "phi3": _USUAL | {".ffn_up": "mlp.gate_up_proj"},
    "granitemoehybrid": _GRANITE_HYBRID, "lfm2": _LFM2, "lfm2_moe": _LFM2,
}  # fmt: skip
# A Qwen3.5 layer's projections that may be stored as one, the first above the second.
_STACKED_PAIRS = {
    ".attn_qkv_gate.weight": (".attn_qkv.weight", ".attn_gate.weight"),
    ".ssm_beta_alpha.weight": (".ssm_beta.weight", ".ssm_alpha.weight"),
}
_INTERLEAVED = (
    "granite", "granitemoehybrid", "granitemoeshared", "llama", "ministral3", "mistral", "mixtral", "smollm3",
)  # fmt: skip
_LAYER = re.compile(r"blk\.(0|[1-9][0-9]{0,8})(\..*)")
_STACK = re.compile(r"(blk\.[0-9]+)\.ffn_(gate|up|down|gate_up)_exps\.weight")
_EXPERT = re.compile(r"(blk\.[0-9]+)\.ffn_(gate|up|down)\.([0-9]+)\.weight")  # in the first files of Mixtral


def named_tensors(stored: Stored, config: Mapping[str, Any]) -> dict[str, Weight]:
    """A tensor that fits no rule keeps its name, so that the family refuses it."""
    kind = config["model_type"]
    names, root = _NAMES.get(kind, _USUAL), "h" if kind == "gpt2" else "model.layers"
    named = {}
    for name, weight in _separate(stored, config):
        if not (within := _LAYER.fullmatch(name)):
            named[_renamed(name, names) or name] = weight
        else:
            new = _renamed(within[2], names)
            named[f"{root}.{within[1]}.{new}" if new else name] = _restored(within[2], weight, config)
    if kind != "gpt2":
        named.pop(ROPE_DIVISORS, None)  # the config has it
    if "long_factor" in config.get("rope_parameters", ()):
        named = {name: each for name, each in named.items() if name not in LONGROPE.values()}
    return named


def is_mtp(name: str, config: Mapping[str, Any]) -> bool:
    """MTP layers are stored as the blocks after the model's last."""
    within, layers = _LAYER.fullmatch(name), config.get("num_hidden_layers", 0)
    return within is not None and 0 <= int(within[1]) - layers < config.get("mtp_num_hidden_layers", 0)


def named_mtp_tensors(stored: Stored, config: Mapping[str, Any]) -> dict[str, Weight]:
    """Those of the first MTP layer, as a checkpoint names them."""
    at, named = f"blk.{config['num_hidden_layers']}", {}
    block = {name: each for name, each in stored.items() if name.startswith(f"{at}.")}
    for name, weight in _separate(block, config):
        within = name.removeprefix(at)
        new = _MTP.get(within) or f"mtp.layers.0.{_renamed(within, _QWEN3_5) or within[1:]}"
        named[new] = _restored(within, weight, config)
    return named


def _renamed(name: str, names: Mapping[str, str]) -> str | None:
    stem, dot, rest = name[1:].partition(".")
    stem = name[:1] + stem
    return names.get(name) or (names[stem] + dot + rest if stem in names else None)


def _separate(stored: Stored, config: Mapping[str, Any]) -> Iterator[tuple[str, Weight]]:
    """Splits fused projections and stacked experts into a tensor each."""
    experts = config.get("num_experts", config.get("num_local_experts"))
    for name, weight in stored.items():
        at, fused, end = name.partition(".attn_qkv.")
        output = stored.get(f"{at}.attn_output.weight")
        if fused and output and config["model_type"] != "gpt2":
            queries = output.shape[-1] * (2 if "qwen3_5" in config["model_type"] else 1)  # with their gates
            keys = max(weight.shape[0] - queries, 0) // 2
            yield f"{at}.attn_q.{end}", rows(weight, 0, weight.shape[0] - 2 * keys)
            yield f"{at}.attn_k.{end}", rows(weight, queries, keys)
            yield f"{at}.attn_v.{end}", rows(weight, queries + keys, keys)
        elif (stack := _STACK.fullmatch(name)) and weight.shape[:-2] == (experts,):
            yield from _experts(stack[1], stack[2].split("_"), weight)
        elif expert := _EXPERT.fullmatch(name):
            yield f"{expert[1]}.experts.{expert[3]}.{expert[2]}_proj.weight", weight
        elif (
            (layer := _LAYER.fullmatch(name))
            and layer[2] in _STACKED_PAIRS
            and "linear_value_head_dim" in config
        ):
            yield from _pair(f"blk.{layer[1]}", _STACKED_PAIRS[layer[2]], weight, config)
        else:
            yield name, weight


def _pair(
    at: str, names: tuple[str, str], both: Weight, config: Mapping[str, Any]
) -> Iterator[tuple[str, Weight]]:
    """The second has a row for each value head, or for each of their elements."""
    second = config["linear_num_value_heads"] * (config["linear_value_head_dim"] if "gate" in names[1] else 1)
    first = max(both.shape[0] - second, 0)
    yield at + names[0], rows(both, 0, first)
    yield at + names[1], rows(both, first, both.shape[0] - first)


def _experts(at: str, projections: list[str], stack: Weight) -> Iterator[tuple[str, Weight]]:
    for projection, weights in zip(projections, unstacked(stack, len(projections)), strict=True):
        for expert, weight in enumerate(weights):
            yield f"{at}.experts.{expert}.{projection}_proj.weight", weight


def _restored(name: str, weight: Weight, config: Mapping[str, Any]) -> Weight:
    shape = weight.shape
    if name.startswith((".attn_q.", ".attn_k.")) and config["model_type"] in _INTERLEAVED:
        return pairs_apart(weight, config["head_dim"])
    # Axes of one element are dropped on the way into a file.
    if name in (".ssm_conv1d.weight", ".shortconv.conv.weight"):
        return reshaped(weight, *shape[:-1], 1, shape[-1])
    if name == ".ffn_gate_inp_shexp.weight" and len(shape) == 1:
        return reshaped(weight, 1, *shape)
    # Mamba's vectors gain such an axis.
    if name in (".ssm_a", ".ssm_d", ".ssm_norm.weight") and 1 in shape:
        return reshaped(weight, math.prod(shape))
    return weight
