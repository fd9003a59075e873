"""Which family reads which checkpoint. A family is a function from a config and its tensors to a graph."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from forerun.errors import ForerunError, UnsupportedError
from forerun.models.checkpoint import Checkpoint
from forerun.models.families import (
    bart,
    gemma3,
    gemma4,
    gpt2,
    gpt_oss,
    granite,
    lfm2,
    llama,
    mistral,
    olmo,
    phi3,
    qwen,
    qwen3_5,
    t5,
)
from forerun.models.fields import Fields, Tensors
from forerun.models.fp8 import read_fp8
from forerun.models.graph import Graph, Weight
from forerun.models.weights import OTHER_PARTS

_FAMILIES: dict[str, Callable[[Fields, Tensors], Graph]] = {
    "bart": bart.bart,
    "gemma3_text": gemma3.gemma3,
    "gemma4_text": gemma4.gemma4,
    "gemma4_unified_text": gemma4.gemma4_unified,
    "gpt2": gpt2.gpt2,
    "gpt_oss": gpt_oss.gpt_oss,
    "granite": granite.granite,
    "granitemoe": granite.granite_moe,
    "granitemoehybrid": granite.granite_hybrid,
    "granitemoeshared": partial(granite.granite_moe, shared=True),
    "lfm2": lfm2.lfm2,
    "lfm2_moe": partial(lfm2.lfm2, sparse=True),
    "llama": llama.llama,
    "ministral": llama.mistral,
    "ministral3": mistral.ministral3,
    "mistral": llama.mistral,
    "mixtral": mistral.mixtral,
    "mt5": t5.mt5,
    "olmo2": olmo.olmo2,
    "olmo3": olmo.olmo3,
    "phi3": phi3.phi3,
    "qwen2": qwen.qwen2,
    "qwen3": qwen.qwen3,
    "qwen3_5_moe_text": partial(qwen3_5.qwen3_5, sparse=True),
    "qwen3_5_text": qwen3_5.qwen3_5,
    "qwen3_moe": qwen.qwen3_moe,
    "smollm3": llama.smollm3,
    "t5": t5.t5,
}
# Multimodal models, each with the kind of its text model unless text_config names another.
_MULTIMODAL = {kind.removesuffix("_text"): kind for kind in _FAMILIES if kind.endswith("_text")}
_MULTIMODAL["mistral3"] = "mistral"
# bart-base and bart-large declare the bare model, whose embedding is their output layer.
_GENERATES = re.compile(r"\w+(ForCausalLM|ForConditionalGeneration|LMHeadModel)|BartModel")
# Some trainers save the prefix several times.
_TEXT_MODEL = re.compile(r"^(model(\.language_model)++|language_model\.model)\.")


def expected_tensors(config: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    """Their shapes. It refuses what we cannot run from the config alone, before any weight is downloaded."""
    tensors = Tensors(None)
    _graph(config, tensors)
    return tensors.taken


def read_graph(checkpoint: Checkpoint, merged: Mapping[str, Weight] | None = None) -> Graph:
    """`merged` weights take the place of the stored ones."""
    weights, named = {**checkpoint.tensors, **(merged or {})}, dict[str, str]()
    for name, weight in weights.items():
        if not OTHER_PARTS.search(name):
            short = re.sub(r"^(model\.|language_model\.)+(?=lm_head)", "", _TEXT_MODEL.sub("model.", name))
            if weights[other := named.setdefault(short, name)] is not weight:
                raise ForerunError(
                    f"{checkpoint.folder} holds both {other!r:.200} and {name!r:.200}; "
                    "use the files of one model."
                )
    return build_graph(checkpoint.config, Tensors({short: weights[name] for short, name in named.items()}))


def is_known(kind: str) -> bool:
    return kind in _FAMILIES or kind in _MULTIMODAL


def has_adopted_code(config: Mapping[str, Any]) -> bool:
    """Phi's checkpoints still bring the class that transformers took over from them."""
    match config:
        case {"model_type": "phi3", "auto_map": {"AutoModelForCausalLM": str(name)}}:
            return name.endswith("modeling_phi3.Phi3ForCausalLM")
    return False


def build_graph(config: Mapping[str, Any], tensors: Tensors) -> Graph:
    graph = _graph(config, tensors)
    tensors.finish()
    return graph


def _graph(config: Mapping[str, Any], tensors: Tensors) -> Graph:
    fields, kind = Fields(config, tensors.source), str(config.get("model_type"))
    if not is_known(kind):
        raise UnsupportedError(f"The cpu engine does not know the architecture {kind!r}")
    declared = config.get("architectures")
    if not (isinstance(declared, list) and all(_GENERATES.fullmatch(str(name)) for name in declared)):
        fields.only("architectures")
    if has_adopted_code(config):
        fields.ignore("auto_map")
    fields.only("auto_map")
    outer = fields
    if kind in _MULTIMODAL:
        fields = outer.group("text_config")
        kind = fields.choice("model_type", list(_FAMILIES), _MULTIMODAL[kind])
        if outer.flag("tie_word_embeddings"):
            fields.ignore("tie_word_embeddings")
            fields.assume(tie_word_embeddings=True)
    if kind == "gpt2":  # whose matrices are stored transposed, and blocks cannot be turned
        outer.only("quantization_config")
        fields.only("quantization_config")
    elif kind != "gpt_oss":  # which is published in MXFP4
        read_fp8(tensors, outer, fields)
    fields.only("is_causal", True)
    graph = _FAMILIES[kind](fields, tensors)
    fields.finish()
    return replace(graph, family=kind, longer=graph.longer and replace(graph.longer, family=kind))
