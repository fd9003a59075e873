"""From the config of a DFlash or DSpark head, in any of its dialects, to one value."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from forerun.errors import ForerunError, UnsupportedError
from forerun.models import graph as op
from forerun.models.attention import FULL, MAX_HEAD_SIZE, SLIDING, Attention, with_windows
from forerun.models.fields import Fields, Tensors
from forerun.models.net import MAX_LAYERS, Net, read_function
from forerun.models.rope import Rope, read_rope, scaled_rope

MAX_BLOCK = 256
_CAP = "final_logit_softcapping"
_GEMMA = "Gemma4DSparkModel"
_DEEPSPEC = ("Qwen3DSparkModel", _GEMMA)
_DSPARK = (*_DEEPSPEC, "Lfm2DSparkDraftModel", "DSparkDraftModel", "DSparkSpeculator")
_ARCHITECTURES = (*_DSPARK, "DFlashDraftModel", "DFlashSpeculator")
# Fields that change the arithmetic, each with the values at which it does not.
_NOT_BUILT: dict[str, tuple[object, ...]] = {
    "add_swa_attention_sink_bias": (False,), "attention_sink_bias": (False,), "attention_value_scale": (1,),
    "conv_group_size": (), "conv_kernel_size": (), "dflash_query_causal": (False,),
    "enable_qwen35_gated_q_proj": (False,), "is_neox_style": (True,), "log_snr_conditioning": (False,),
    "logit_scale": (1,), "markov_head_type": ("vanilla",), "quantization_config": (), "selector_rank": (),
    "selector_top_k": (), "swa_window_size": (), "use_aux_hidden_state": (True,), "use_swa": (False,),
}  # fmt: skip
# These serve training or other runtimes, or the tensors tell the same.
_INERT = (
    "auto_map", "has_embed_tokens", "has_lm_head", "max_anchors", "num_anchors", "speculators_config",
    "speculators_version", "target_model_type", "target_text_model_type",
)  # fmt: skip
# Trainers start from a copy of the target's config. No head's code reads these fields of it.
_INHERITED = (
    "attn_output_gate", "decoder_sparse_step", "full_attention_interval", "linear_conv_kernel_dim",
    "linear_key_head_dim", "linear_num_key_heads", "linear_num_value_heads", "linear_value_head_dim",
    "mamba_ssm_dtype", "mlp_bias", "mlp_only_layers", "moe_intermediate_size", "mtp_num_hidden_layers",
    "mtp_use_dedicated_embeddings", "norm_topk_prob", "num_experts", "num_experts_per_tok",
    "num_kv_shared_layers", "output_gate_type", "output_router_logits", "router_aux_loss_coef",
    "shared_expert_intermediate_size", "top_k_experts", "use_bidirectional_attention",
    "vocab_size_per_layer_input", "experts_per_token", "initial_context_length", "num_local_experts",
    "swiglu_limit",
)  # fmt: skip


@dataclass(frozen=True)
class Layer:
    attention: Attention
    causal: bool  # within the block


@dataclass(frozen=True)
class Layout:
    taps: Sequence[int]  # as `layer_output` counts them
    layers: Sequence[Layer]
    rope: Rope
    width: int
    inner: int
    epsilon: float
    function: op.Function
    gemma: bool  # a layer has a norm after each half too, and a scalar
    adjacent_rope: bool  # RoPE pairs neighbours, and not elements that lie half a head apart
    rows: int
    mask_token: int
    first_slot: int
    frozen_embedding: bool  # an embedding in the checkpoint is a copy of the target's
    embedding_scale: float
    vocab_size: int  # of the logits
    output_scale: float
    cap: float | None
    markov_rank: int  # 0 without a Markov head
    confidence_width: int  # 0 without a confidence head


@contextmanager
def refusals() -> Iterator[None]:
    """The readers of fields and tensors speak of a model, which another engine might run."""
    try:
        yield
    except ForerunError as error:
        way_out = "; use another head." if isinstance(error, UnsupportedError) else ""
        raise ForerunError(f"Cannot use the draft head: {error}{way_out}") from error


def read_layout(values: Mapping[str, Any], source: str, target: op.Graph) -> Layout:
    wrapped = "speculators_model_type" in values
    nested = ["transformer_layer_config"] if wrapped else ["dflash_config", "dspark_config"]
    merged = dict(values)
    for group in nested:
        Fields(values, source).group(group)  # it must be an object
        merged |= {name: value for name, value in (values.get(group) or {}).items() if value is not None}
    merged["architectures"] = values.get("architectures")
    config = Fields(merged | {_CAP: merged.get(_CAP) or None}, source)  # a cap of 0 is none
    config.ignore(*nested, *_INERT, *_INHERITED)
    for name, neutral in _NOT_BUILT.items():
        config.only(name, *neutral)
    declared = set(config.listed("architectures", _ARCHITECTURES))
    gemma, frozen = _GEMMA in declared, wrapped or not declared.isdisjoint(_DEEPSPEC)
    dspark = config.choice("projector_type", [None, "dspark"], None) or not declared.isdisjoint(_DSPARK)
    if wrapped:
        _assume_speculators(config)
    # DeepSpec saves its DFlash as a DSpark without a Markov head, so the class tells where slots start.
    config.assume(sample_from_anchor=bool(dspark), rope_is_neox_style=True, max_position_embeddings=32_768)
    first_slot = int(not config.flag("sample_from_anchor"))
    rows = config.size("block_size", 16, least=first_slot + 1, most=MAX_BLOCK)

    function = read_function(config, "hidden_activation", "gelu_pytorch_tanh") if gemma else None
    net = Net.read(config, Tensors(None), function)
    _require_fit(config, net, target)
    attention = Attention.read(config, net)
    if gemma:
        attention = _gemma(config, attention)
        rope = scaled_rope(
            config.group("rope_parameters").group(FULL), attention.size, net.context_length, 1e6
        )
    else:
        rope = (_whole_rope if frozen else read_rope)(config, attention.size, net.context_length)
    # z-lab trains on the target's embeddings as its first layer reads them, and speculators on its table.
    scale = math.sqrt(net.width) if gemma else 1 if frozen else _embedding_scale(target)
    rank = config.size("markov_rank", 0, least=0)
    config.assume(confidence_head_with_markov=True)
    confidence_width = net.width + rank * config.flag("confidence_head_with_markov")
    layout = Layout(
        taps=_taps(config, net, target, wrapped, frozen),
        layers=_layers(config, net, attention, rows, wrapped),
        rope=rope,
        width=net.width,
        inner=config.size("intermediate_size"),
        epsilon=net.epsilon,
        function=net.function,
        gemma=gemma,
        adjacent_rope=not config.flag("rope_is_neox_style"),
        rows=rows,
        mask_token=_mask_token(config, target),
        first_slot=first_slot,
        frozen_embedding=frozen,
        embedding_scale=config.number("input_embedding_scale", scale),
        vocab_size=config.size("draft_vocab_size", net.vocab_size, most=net.vocab_size),
        output_scale=config.number("output_multiplier", 1),
        cap=config.number(_CAP) if _CAP in config else None,
        markov_rank=rank,
        confidence_width=confidence_width * config.flag("enable_confidence_head"),
    )
    config.finish()
    return layout


def _assume_speculators(config: Fields) -> None:
    if config.choice("speculators_model_type", ["dflash", "dspark"], "dflash") == "dspark":
        config.assume(markov_rank=256, enable_confidence_head=True)
    # Its releases from before these two fields trained only so.
    config.assume(sample_from_anchor=False, sliding_window_non_causal=True, block_size=8)


def _require_fit(config: Fields, net: Net, target: op.Graph) -> None:
    width, layers = target.embedding.shape[1], target.hidden_layers
    for name, own, wanted in (
        ("hidden_size", net.width, width),
        ("target_hidden_size", config.size("target_hidden_size", width), width),
        ("vocab_size", net.vocab_size, target.vocab_size),
        ("num_target_layers", config.size("num_target_layers", layers), layers),
    ):
        if own != wanted:
            raise _for_another(config, f"{name} to {own}", str(wanted))


def _for_another(config: Fields, setting: str, actual: str) -> ForerunError:
    return ForerunError(
        f"it is for another target, since {config.source} sets {setting}, and this target has {actual}; "
        "use a head that was trained for this model."
    )


def _mask_token(config: Fields, target: op.Graph) -> int:
    if (token := config.size("mask_token_id", least=0)) >= target.vocab_size:
        raise _for_another(config, f"mask_token_id to {token}", f"{target.vocab_size} tokens")
    return token


def _taps(config: Fields, net: Net, target: op.Graph, wrapped: bool, frozen: bool) -> list[int]:
    """z-lab and DeepSpec number a layer's output, and speculators its input."""
    name, layers = "aux_hidden_state_layer_ids" if wrapped else "target_layer_ids", target.hidden_layers
    if not frozen:
        spread = [round(1 + i * (layers - 4) / max(net.layers - 1, 1)) for i in range(net.layers)]
        config.assume(target_layer_ids=spread if net.layers > 1 else [layers // 2])
    ids = config.integers(name, least=wrapped - 1, most=MAX_LAYERS)
    if max(ids) - wrapped >= layers:
        raise _for_another(config, f"{name} to {ids!s:.200}", f"{layers} layers")
    if frozen and max(ids) - wrapped == layers - 1:
        raise ForerunError(
            f"{name} in {config.source} asks for the last layer's output before its norm, which the cpu "
            "engine does not give; use another head."
        )
    return [each - wrapped for each in ids]


def _embedding_scale(target: op.Graph) -> float:
    match target.operations:
        case [op.Embed(), op.Scale(factor=float() as factor), *_]:
            return factor
    return 1


def _whole_rope(config: Fields, size: int, context: int) -> Rope:
    """DeepSpec and speculators give RoPE to whole heads, whatever share the target's config has."""
    older, newer = config.group("rope_scaling"), config.group("rope_parameters")
    rope = older or newer.group(SLIDING) or newer
    for fields in (config, rope):
        fields.ignore("partial_rotary_factor")
    return scaled_rope(rope, size, context, config.number("rope_theta", 1e4))


def _gemma(config: Fields, attention: Attention) -> Attention:
    """Every layer is like one of Gemma 4's without a window."""
    config.only("enable_moe_block", False)
    config.only("hidden_size_per_layer_input", 0)
    config.only("use_double_wide_mlp", False)
    size, same = config.size("global_head_dim", most=MAX_HEAD_SIZE), config.flag("attention_k_eq_v")
    kv_heads = config.size("num_global_key_value_heads", attention.kv_heads)
    kv_heads = kv_heads if same else attention.kv_heads
    for layer in config.numbered("per_layer_config").values():  # newer trainers repeat these sizes there
        layer.only("head_dim", size)
        layer.only("num_key_value_heads", kv_heads)
        layer.refuse_rest()
    return replace(attention, size=size, kv_heads=kv_heads, scale=1, values_normed=True, values_are_keys=same)


def _layers(config: Fields, net: Net, attention: Attention, rows: int, wrapped: bool) -> list[Layer]:
    used, first = config.flag("use_sliding_window"), config.size("max_window_layers", 28, least=0)
    # A window hides only older keys, so the block must fit in it. It moves with each row, as z-lab's does.
    # speculators trains with one that stays at the root, and so shows a row up to `rows` more old keys.
    window = config.size("sliding_window", least=rows) if "sliding_window" in config else None
    layers = with_windows(config, net, attention, window, lambda layer: used and layer >= first)
    sliding_causal = not (wrapped and config.flag("sliding_window_non_causal"))
    stated = [config.flag(name) for name in ("is_causal", "causal", "causal_head") if name in config]
    return [Layer(each, stated[0] if stated else bool(each.window) and sliding_causal) for each in layers]
