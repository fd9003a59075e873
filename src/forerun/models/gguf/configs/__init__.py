"""From a file's metadata to the config that its family reads.

What the format does not store is as llama.cpp takes it, but for the known `omissions`. An unknown key of the
architecture is refused.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from forerun.errors import ForerunError
from forerun.models.fields import Fields
from forerun.models.gguf.configs import gemma, gpt2, gpt_oss, granite, lfm2, llama, olmo, phi3, qwen
from forerun.models.gguf.configs.keys import Config, Stored, dense
from forerun.models.gguf.omissions import omitted

# Each with the `model_type` of its family, unless the reader of its keys sets another.
_ARCHITECTURES: dict[str, tuple[str, Callable[[Fields, Stored], Config]]] = {
    "gemma3": ("gemma3_text", gemma.gemma3),
    "gemma4": ("gemma4_text", gemma.gemma4),
    "gpt-oss": ("gpt_oss", gpt_oss.gpt_oss),
    "gpt2": ("gpt2", gpt2.gpt2),
    "granite": ("granite", granite.granite),
    "granitehybrid": ("granitemoehybrid", granite.granite_hybrid),
    "granitemoe": ("granitemoeshared", partial(granite.granite, sparse=True)),
    "lfm2": ("lfm2", lfm2.lfm2),
    "lfm2moe": ("lfm2_moe", partial(lfm2.lfm2, sparse=True)),
    "llama": ("llama", llama.llama_or_mistral),
    "mistral3": ("llama", llama.mistral3),
    "olmo2": ("olmo3", olmo.olmo),
    "phi3": ("phi3", phi3.phi3),
    "qwen2": ("qwen2", dense),
    "qwen3": ("qwen3", dense),
    "qwen35": ("qwen3_5_text", qwen.qwen3_5),
    "qwen35moe": ("qwen3_5_moe_text", partial(qwen.qwen3_5, sparse=True)),
    "qwen3moe": ("qwen3_moe", qwen.qwen3_moe),
    "smollm3": ("smollm3", llama.smollm3),
}
EMBEDDING = "token_embd.weight"
# Keys that files often spell out, with the values at which they change nothing.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "attention.causal": (True,), "attn_logit_softcapping": (0,), "expert_count": (0,),
    "expert_feed_forward_length": (0,), "expert_group_count": (0, 1), "expert_group_used_count": (0, 1),
    "expert_shared_feed_forward_length": (0,), "expert_used_count": (0,), "pooling_type": (0,),
    "rope.scaling.attn_factor": (1,), "rope.scaling.yarn_attn_factor": (1,),
    "rope.scaling.yarn_ext_factor": (1,), "tensor_data_layout": ("reference",),
    "attention.temperature_scale": (0,), "rope.scaling.yarn_log_multiplier": (0,),
}  # fmt: skip
# A text model's file may describe the parts for images and sound that another file holds.
_OTHER_PARTS = ("mm.", "vision.", "audio.")


def require_known(architecture: str, origin: str) -> None:
    if architecture not in _ARCHITECTURES:
        raise ForerunError(
            f"{origin} has the architecture {architecture!r:.60}, which Forerun does not know; "
            "use another model, or this one's safetensors version."
        )


def read_config(architecture: str, metadata: Mapping[str, Any], stored: Stored, origin: str) -> Config:
    require_known(architecture, origin)
    if EMBEDDING not in stored:
        raise ForerunError(f"{origin} has no tensor {EMBEDDING}; give a file that holds a whole model.")
    keys = own_keys(architecture, metadata, origin)
    kind, translate = _ARCHITECTURES[architecture]
    config = translate(keys, stored)
    keys.refuse_rest()
    # An output layer counts where the file has one.
    config |= {"vocab_size": stored[EMBEDDING].shape[0], "tie_word_embeddings": True}
    return config | omitted(config, metadata) if config.setdefault("model_type", kind) == "llama" else config


def own_keys(architecture: str, metadata: Mapping[str, Any], origin: str) -> Fields:
    prefix = f"{architecture}."
    own = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
    own = {key: value for key, value in own.items() if not key.startswith(_OTHER_PARTS)}
    keys = Fields(
        {key: value for key, value in own.items() if value not in _NEUTRAL.get(key, ())}, origin, prefix
    )
    keys.ignore("vocab_size")
    if not architecture.startswith("granite"):  # where it switches RoPE on
        keys.ignore("rope.scaling.finetuned")
    return keys
