"""A tiny random checkpoint of each family, saved by transformers. The fields are in the older spelling."""

import os
import tempfile
from copy import deepcopy
from functools import cache
from pathlib import Path

from support import tiny

_SIZES = {
    "vocab_size": 259, "hidden_size": 78, "intermediate_size": 101, "num_hidden_layers": 2,
    "num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 18, "max_position_embeddings": 1000,
}  # fmt: skip
_LLAMA3 = {
    "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}  # fmt: skip
_YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 250}
_EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 37}
_GEMMA3 = _SIZES | {
    "num_hidden_layers": 3, "sliding_window": 9, "sliding_window_pattern": 2, "query_pre_attn_scalar": 11,
    "rope_theta": 900.0, "rope_local_base_freq": 70.0, "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}  # fmt: skip
_GEMMA4 = _SIZES | {
    "layer_types": ["sliding_attention", "full_attention"], "sliding_window": 21, "global_head_dim": 40,
    "final_logit_softcapping": 7.0,
}  # fmt: skip
_GEMMA4_EDGE = _GEMMA4 | {
    "num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2, "use_double_wide_mlp": True, "hidden_size_per_layer_input": 13,
    "vocab_size_per_layer_input": 259,
}  # fmt: skip
_GEMMA4_LARGE = _GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_QWEN3_5 = _SIZES | {
    "num_hidden_layers": 3, "full_attention_interval": 2, "head_dim": 24, "linear_key_head_dim": 10,
    "linear_value_head_dim": 37, "linear_num_key_heads": 2, "linear_num_value_heads": 4,
}  # fmt: skip
_GRANITE = _SIZES | {
    "attention_multiplier": 0.13, "embedding_multiplier": 5.0, "residual_multiplier": 0.6,
    "logits_scaling": 3.0,
}  # fmt: skip
_GRANITE_EXPERTS = _GRANITE | {"num_local_experts": 7, "num_experts_per_tok": 3, "intermediate_size": 37}
_GRANITE4 = {
    "model_type": "granitemoehybrid", "layer_types": ["attention"] * 2, "shared_intermediate_size": 29,
    "mamba_n_heads": 4,
}  # fmt: skip
_LFM2 = _SIZES | {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
_EYES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_PHI3 = _SIZES | {"model_type": "phi3", "hidden_size": 96, "head_dim": 16, "partial_rotary_factor": 0.75}
LONGROPE = {"type": "longrope", "short_factor": [1, 1, 1.5, 2, 2, 3], "long_factor": [1, 2, 3, 5, 8, 13]}
_MINISTRAL3 = _SIZES | {"model_type": "ministral3", "rope_parameters": {
    "rope_type": "yarn", "rope_theta": 900.0, "factor": 40.0, "original_max_position_embeddings": 25,
    "mscale": 1.0, "mscale_all_dim": 0.75, "llama_4_scaling_beta": 0.25,
}}  # fmt: skip

TEXT_ONLY = {
    "llama3": _SIZES | {"model_type": "llama", "rope_theta": 500, "rope_scaling": _LLAMA3, "mlp_bias": True},
    "mistral": _SIZES | {"model_type": "mistral", "sliding_window": 9},
    "qwen2": _SIZES | {
        "model_type": "qwen2", "rope_scaling": _YARN, "use_sliding_window": True, "sliding_window": 40,
        "max_window_layers": 1, "tie_word_embeddings": True,
    },
    "qwen3": _SIZES | {"model_type": "qwen3", "attention_bias": True, "sliding_window": 5},
    "qwen3 moe": _SIZES | _EXPERTS | {
        "model_type": "qwen3_moe", "num_hidden_layers": 3, "mlp_only_layers": [1],
    },
    "smollm3": _SIZES | {"model_type": "smollm3", "no_rope_layer_interval": 2},
    "gemma3": _GEMMA3 | {"model_type": "gemma3_text", "final_logit_softcapping": 9.0},
    "gemma4": _GEMMA4_EDGE | {"model_type": "gemma4_text"},
    "gemma4 moe": _GEMMA4_LARGE | {
        "model_type": "gemma4_text", "enable_moe_block": True, "num_experts": 7, "top_k_experts": 2,
        "moe_intermediate_size": 37, "hidden_size_per_layer_input": 0,
    },
    "gpt-oss moe": _SIZES | {
        "model_type": "gpt_oss", "num_local_experts": 7, "num_experts_per_tok": 3, "intermediate_size": 37,
        "sliding_window": 9, "swiglu_limit": 1.5, "rope_scaling": _YARN | {"truncate": False},
    },
    "gpt2": {
        "model_type": "gpt2", "vocab_size": 259, "n_embd": 78, "n_layer": 2, "n_head": 6, "n_positions": 1000,
        "n_inner": 101, "scale_attn_by_inverse_layer_idx": True,
    },
    "granite4 hybrid moe": _GRANITE_EXPERTS | _GRANITE4 | {
        "num_hidden_layers": 3, "layer_types": ["mamba", "attention", "mamba"], "mamba_d_state": 10,
        "mamba_proj_bias": True, "logits_scaling": 0.8,
    },
    "olmo3": _SIZES | {
        "model_type": "olmo3", "layer_types": ["sliding_attention", "full_attention"], "sliding_window": 9,
        "rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 250},
    },
    "qwen3.5": _QWEN3_5 | {"model_type": "qwen3_5_text", "attention_bias": True},
    "qwen3.5 moe": _QWEN3_5 | _EXPERTS | {
        "model_type": "qwen3_5_moe_text", "num_hidden_layers": 2, "shared_expert_intermediate_size": 29,
        "linear_conv_kernel_dim": 2,
    },
    "lfm2 moe": _LFM2 | _EXPERTS | {
        "model_type": "lfm2_moe", "num_dense_layers": 1, "routed_scaling_factor": 1.5,
    },
}  # fmt: skip
VARIANTS = {
    "ministral3": _MINISTRAL3,
    "mixtral moe": _SIZES | {"model_type": "mixtral", "num_local_experts": 5, "sliding_window": 70},
    "phi3": _PHI3 | {"sliding_window": 9},
    "phi4 mini": _PHI3 | {
        "rope_scaling": LONGROPE, "original_max_position_embeddings": 500, "sliding_window": 2000,
        "tie_word_embeddings": True,
    },
    "lfm2": _SIZES | {
        "model_type": "lfm2", "full_attn_idxs": [0], "block_ff_dim": 140, "block_multiple_of": 13,
        "block_ffn_dim_multiplier": 1.1, "conv_bias": True, "conv_L_cache": 4, "tie_embedding": False,
    },
    "long window": _SIZES | {"model_type": "mistral", "sliding_window": 300},
    "relu": _SIZES | {"model_type": "llama", "hidden_act": "relu"},
    "exact gelu": TEXT_ONLY["gpt2"] | {"activation_function": "gelu"},
    "no window": _SIZES | {"model_type": "mistral", "sliding_window": None},
    "ministral": _SIZES | {
        "model_type": "ministral", "sliding_window": 9,
        "layer_types": ["full_attention", "sliding_attention"],
    },
    "qwen3 moe, normalized": _SIZES | _EXPERTS | {
        "model_type": "qwen3_moe", "norm_topk_prob": True, "decoder_sparse_step": 2,
    },
    "granite3": _GRANITE | {"model_type": "granite", "mlp_bias": True, "attention_bias": True},
    "granite3 moe": _GRANITE_EXPERTS | {"model_type": "granitemoe"},
    "granite moe, shared": _GRANITE_EXPERTS | {
        "model_type": "granitemoeshared", "shared_intermediate_size": 29,
    },
    "granite4 moe": _GRANITE_EXPERTS | _GRANITE4 | {"position_embedding_type": "rope"},
    "granite4 without rope": _GRANITE | _GRANITE4 | {"num_local_experts": 0, "num_experts_per_tok": 0},
    "olmo2": _SIZES | {"model_type": "olmo2"},
    "gemma4 unified": _GEMMA4_LARGE | {"model_type": "gemma4_unified_text"},
    "gemma3 with eyes": {
        "model_type": "gemma3", "text_config": _GEMMA3, "mm_tokens_per_image": 4,
        "vision_config": _EYES | {"image_size": 8, "patch_size": 4},
    },
    "gemma4 with eyes": {
        "model_type": "gemma4", "text_config": _GEMMA4_EDGE,
        "vision_config": _EYES | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4},
    },
    "mistral with eyes": {
        "model_type": "mistral3", "text_config": _SIZES | {"model_type": "mistral", "sliding_window": None},
        "vision_config": _EYES | {"model_type": "pixtral", "head_dim": 8, "image_size": 8, "patch_size": 4},
        "tie_word_embeddings": False,
    },
    "qwen3.5 with eyes": {
        "model_type": "qwen3_5", "text_config": _QWEN3_5, "tie_word_embeddings": True,
        "vision_config": {
            "depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 78,
            "num_position_embeddings": 4,
        },
    },
}  # fmt: skip
ALL = TEXT_ONLY | VARIANTS
RECURRENT = [name for name in ALL if name.startswith(("qwen3.5", "lfm2", "granite4 hybrid"))]
_FOLDER = tempfile.TemporaryDirectory()


@cache
def original(name):
    import torch
    import transformers

    fields = deepcopy(ALL[name])
    fields.get("text_config", fields).update(eos_token_id=None, bos_token_id=2, pad_token_id=1)
    multimodal = "text_config" in fields
    loader = transformers.AutoModelForImageTextToText if multimodal else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    model = loader.from_config(
        transformers.AutoConfig.for_model(**fields), experts_implementation="eager"
    ).eval()
    with torch.no_grad():
        for key, weight in model.state_dict().items():
            if weight.ndim > 1:
                weight.normal_(0, 1.2 * weight.shape[-1] ** -0.5)
            elif "A_log" in key:
                weight.uniform_(-4, 1)
            elif "gemma4" in name and ("q_norm" in key or "k_norm" in key):
                weight.uniform_(0.2, 0.8)  # nothing else scales its scores
            else:
                weight.add_(torch.rand_like(weight) - 0.5)
    return model


@cache
def saved(name):
    """An emulated CPU has no torch, and finds them in the folder where its host has saved them."""
    folder = Path(os.environ.get("FORERUN_TEST_FAMILIES", _FOLDER.name)) / name
    if not folder.exists():
        original(name).save_pretrained(folder)
        tiny.save_tokenizer(folder)
    return folder


def edited(name, *arguments, **keywords):
    return tiny.edited(saved(name), *arguments, **keywords)
