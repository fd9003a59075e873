"""Configs as their makers spell them: each plans with no warning, and with the published count of weights."""

import math

import pytest
from support import fp8

from forerun.errors import UnsupportedError
from forerun.models.families import expected_tensors


def sizes(vocabulary, width, layers, heads, kv_heads, **more):
    return more | {
        "vocab_size": vocabulary, "hidden_size": width, "num_hidden_layers": layers,
        "num_attention_heads": heads, "num_key_value_heads": kv_heads, "max_position_embeddings": 131072,
    }  # fmt: skip


# Beside rope_scaling, the base stands on its own.
LLAMA3 = sizes(128256, 4096, 32, 32, 8, model_type="llama", intermediate_size=14336) | {
    "rope_theta": 5e5, "pretraining_tp": 1, "_name_or_path": "/somewhere",
    "rope_scaling": {
        "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}  # fmt: skip
# Windows that are switched off, a null for no scaling, and a base that is a whole number.
QWEN3 = sizes(151936, 4096, 36, 32, 8, model_type="qwen3", intermediate_size=12288, head_dim=128) | {
    "use_sliding_window": False, "sliding_window": None, "max_window_layers": 36, "rope_scaling": None,
    "rope_theta": 1000000,
}  # fmt: skip
QWEN3_MOE = QWEN3 | sizes(151936, 2048, 48, 32, 4, model_type="qwen3_moe", intermediate_size=6144) | {
    "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True,
    "decoder_sparse_step": 1, "mlp_only_layers": [], "output_router_logits": False,
    "router_aux_loss_coef": 0.001,
}  # fmt: skip
# RoPE's axes for images, the MTP layer, and a field of the mixtures that the dense models have too.
_QWEN3_5 = {
    "head_dim": 256, "attn_output_gate": True, "full_attention_interval": 4, "mlp_only_layers": [],
    "linear_num_key_heads": 16, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4, "mamba_ssm_dtype": "float32", "mtp_num_hidden_layers": 1,
    "mtp_use_dedicated_embeddings": False,
    "rope_parameters": {
        "rope_type": "default", "rope_theta": 10**7, "partial_rotary_factor": 0.25,
        "mrope_section": [11, 11, 10], "mrope_interleaved": True,
    },
}  # fmt: skip
QWEN3_5 = _QWEN3_5 | sizes(248320, 5120, 64, 24, 4, intermediate_size=17408, linear_num_value_heads=48)
QWEN3_5_MOE = _QWEN3_5 | sizes(248320, 2048, 40, 16, 2, linear_num_value_heads=32) | {
    "num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}  # fmt: skip
# Only images attend both ways, and the per-layer inputs keep a vocabulary though they have no width.
_GEMMA4 = {
    "head_dim": 256, "global_head_dim": 512, "attention_k_eq_v": True, "sliding_window": 1024,
    "use_bidirectional_attention": "vision", "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": 262144, "num_kv_shared_layers": 0, "tie_word_embeddings": True,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        "full_attention": {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
    },
}  # fmt: skip
_SIX = ["sliding_attention"] * 5 + ["full_attention"]
GEMMA4 = _GEMMA4 | sizes(262144, 5376, 60, 32, 16, intermediate_size=21504, layer_types=_SIX * 10) | {
    "num_global_key_value_heads": 4, "enable_moe_block": False, "num_experts": None, "top_k_experts": None,
    "expert_intermediate_size": None,
}  # fmt: skip
GEMMA4_MOE = _GEMMA4 | sizes(262144, 2816, 30, 16, 8, intermediate_size=2112, layer_types=_SIX * 5) | {
    "num_global_key_value_heads": 2, "enable_moe_block": True, "num_experts": 128, "top_k_experts": 8,
    "moe_intermediate_size": 704,
}  # fmt: skip
MIXTRAL = sizes(32000, 4096, 32, 32, 8, model_type="mixtral", intermediate_size=14336) | {
    "num_local_experts": 8, "num_experts_per_tok": 2, "sliding_window": None, "router_aux_loss_coef": 0.02,
}  # fmt: skip


def with_eyes(kind, text):
    outer = {"model_type": kind, "image_token_id": 7, "vision_config": {}, "audio_config": None}
    return outer | {"text_config": text | {"model_type": f"{kind}_text", "dtype": "bfloat16"}}


PLANNED = {
    "Llama 3.1 8B": (LLAMA3, 8.0),
    "Qwen3 8B": (QWEN3, 8.2),
    "Qwen3 30B-A3B": (QWEN3_MOE, 30.5),
    "Qwen3 30B-A3B in FP8": (QWEN3_MOE | {"quantization_config": fp8.QWEN}, 30.5),
    "Qwen3.5 27B": (with_eyes("qwen3_5", QWEN3_5), 26.9),
    "Qwen3.5 35B-A3B": (with_eyes("qwen3_5_moe", QWEN3_5_MOE), 34.7),
    "Gemma 4 31B": (with_eyes("gemma4", GEMMA4), 30.7),
    "Gemma 4 26B-A4B": (with_eyes("gemma4", GEMMA4_MOE), 25.2),
    "Mixtral 8x7B": (MIXTRAL, 46.7),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", PLANNED)
def test_it_plans_on_the_cpu_engine(name):
    config, billions = PLANNED[name]
    assert round(sum(map(math.prod, expected_tensors(config).values())) / 1e9, 1) == billions


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (QWEN3 | {"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}, "NVFP4"),
        (with_eyes("qwen3_vl", QWEN3), "architecture 'qwen3_vl'"),
        ({"model_type": "nemotron_h", "auto_map": {"AutoConfig": "own.Config"}}, "architecture 'nemotron_h'"),
    ],
    ids=["nvfp4", "vision", "own code"],
)
def test_or_is_left_to_transformers_for_its_true_reason(config, cause):
    with pytest.raises(UnsupportedError, match=cause):
        expected_tensors(config)
