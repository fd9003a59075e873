"""Each family from a GGUF file, against the same weights from safetensors."""

import gguf
import numpy as np
import pytest
from support import families, gguf_files, tiny

from forerun.decoding.engine import Rows, chain_parents
from forerun.engines.cpu.engine import CpuEngine
from forerun.engines.cpu.machine import start_machine
from forerun.models.checkpoint import read_checkpoint
from forerun.models.derived import floats
from forerun.models.families import read_graph
from forerun.models.gguf.model import read_gguf
from forerun.models.siblings import sibling

pytestmark = pytest.mark.filterwarnings("error:Ignoring unknown fields")

TOKENS = np.random.default_rng(0).integers(0, 259, 60).tolist()
YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 250}
GEMMA3 = {
    "attention.sliding_window": 9, "attention.sliding_window_pattern": 2, "rope.freq_base_swa": 70.0,
    "rope.scaling.type": "linear", "rope.scaling.factor": 8.0,
    "mm.tokens_per_image": 256, "vision.block_count": 27,  # as in Google's files, which have no such tensors
}  # fmt: skip
GEMMA4 = {
    "attention.sliding_window": 21, "attention.key_length": 40, "attention.key_length_swa": 18,
    "rope.freq_base": 1e6,
}  # fmt: skip
EDGE = GEMMA4 | {
    "attention.sliding_window_pattern": [True, False] * 2, "attention.shared_kv_layers": 2,
    "feed_forward_length": [101, 101, 202, 202], "embedding_length_per_layer_input": 13,
}  # fmt: skip
LARGE = GEMMA4 | {"attention.sliding_window_pattern": [True, False], "attention.head_count_kv": [2, 1]}
QWEN3_5 = {
    "rope.dimension_count": 6, "rope.dimension_sections": [1, 1, 1, 0], "ssm.state_size": 10,
    "ssm.group_count": 2, "ssm.time_step_rank": 4, "ssm.inner_size": 4 * 37, "ssm.conv_kernel": 4,
    "full_attention_interval": 2,
}  # fmt: skip
GRANITE = {"attention.scale": 0.13, "embedding_scale": 5.0, "residual_scale": 0.6, "logit_scale": 3.0}
HYBRID = GRANITE | {
    "attention.head_count_kv": [2, 2], "rope.scaling.finetuned": True, "ssm.conv_kernel": 4,
    "expert_count": 7, "expert_shared_feed_forward_length": 29,
}  # fmt: skip
MAMBA = HYBRID | {
    "attention.head_count_kv": [0, 2, 0], "rope.scaling.finetuned": False, "ssm.group_count": 1,
    "ssm.inner_size": 156, "ssm.state_size": 10, "ssm.time_step_rank": 4, "logit_scale": 0.8,
}  # fmt: skip
OLMO3 = YARN | {
    "attention.sliding_window": 9, "attention.sliding_window_pattern": [True, False], "rope.freq_base": 5e5,
}  # fmt: skip
GAIN = {"rope_scaling": families.ALL["olmo3"]["rope_scaling"] | {"attention_factor": 1.25}}
MINISTRAL3 = {
    "rope.freq_base": 900.0, "rope.scaling.type": "yarn", "rope.scaling.factor": 40.0,
    "rope.scaling.original_context_length": 25, "rope.scaling.yarn_log_multiplier": 0.75,
    "attention.temperature_scale": 0.25,
}  # fmt: skip
PHI4 = {
    "rope.dimension_count": 12,
    "rope.scaling.original_context_length": 500,
    "rope.scaling.attn_factor": 1.25,
}
LFM2 = {"attention.head_count_kv": [2, 0], "shortconv.l_cache": 4, "rope.freq_base": 1e6}
LFM2_MOE = LFM2 | {
    "attention.head_count_kv": [0, 2, 0], "shortconv.l_cache": 3, "leading_dense_block_count": 1,
    "expert_gating_func": 2,
}  # fmt: skip
# The checkpoint's architecture, what its config must leave since the format cannot say it, and the keys.
CASES = {
    "llama3": ("llama", {}, {"rope.freq_base": 500.0}),
    "no window": ("mistral3", {}, {}),
    "ministral3": ("mistral3", {}, MINISTRAL3),
    "mixtral moe": (
        "llama",
        {"sliding_window": None},
        {"rope.freq_base": 1e6, "expert_count": 5, "expert_used_count": 2},
    ),
    "phi3": ("phi3", {}, {"rope.dimension_count": 12, "attention.sliding_window": 9}),
    "phi4 mini": ("phi3", {"rope_scaling": families.LONGROPE | {"attention_factor": 1.25}}, PHI4),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 4}, {"rope.freq_base": 2e6}),
    "smollm3, with its pattern": (
        "smollm3",
        {},
        {"rope.freq_base": 2e6, "attention.rope_pattern": [True, False]},
    ),
    "qwen2": ("qwen2", {"use_sliding_window": False}, YARN),
    "qwen3": ("qwen3", {}, {}),
    "qwen3 moe": ("qwen3moe", {"num_hidden_layers": 1, "mlp_only_layers": [], "norm_topk_prob": True}, {}),
    "gemma3": ("gemma3", {"query_pre_attn_scalar": 18}, GEMMA3),
    "gemma4": ("gemma4", {}, EDGE),
    "gemma4 moe": ("gemma4", {}, LARGE),
    "gemma4 unified": ("gemma4", {}, LARGE),
    "gpt2": ("gpt2", {"scale_attn_by_inverse_layer_idx": False, "layer_norm_epsilon": 1e-5}, {}),
    "granite3": ("granite", {}, GRANITE),
    "granite4 moe": ("granitemoe", {}, HYBRID),
    "granite4 hybrid moe": ("granitehybrid", {}, MAMBA),
    "olmo2": ("olmo2", {}, {}),
    "olmo3": ("olmo2", GAIN, OLMO3 | {"rope.scaling.yarn_attn_factor": 1.25}),
    "olmo3, as first published": ("olmo2", GAIN, OLMO3 | {"rope.scaling.attn_factor": 1.25}),
    "lfm2": ("lfm2", {}, LFM2 | {"feed_forward_length": 104}),
    "lfm2 moe": ("lfm2moe", {"routed_scaling_factor": 1}, LFM2_MOE),
    "qwen3.5": ("qwen35", {}, QWEN3_5),
    "qwen3.5 moe": ("qwen35moe", {}, QWEN3_5 | {"ssm.conv_kernel": 2}),
}


def logits(graph):
    engine = CpuEngine(graph, start_machine(1))
    return engine.run([Rows(engine.open(), TOKENS, chain_parents(len(TOKENS)), len(TOKENS))])[0].rows


def translated(name, folder):
    architecture, changes, keys = CASES[name]
    name = name.partition(",")[0]
    config = families.ALL[name] | changes | ({} if name == "gpt2" else {"rms_norm_eps": 1e-5})

    def keep_first_layer(tensors):
        for key in [key for key in tensors if ".layers." in key and ".layers.0." not in key]:
            del tensors[key]

    families.edited(name, folder, keep_first_layer if name == "qwen3 moe" else len, config)
    metadata, tensors = gguf_files.translate(folder, architecture, keys)
    if name == "llama3":
        scaled = families.original(name).model.rotary_emb.inv_freq.numpy()
        tensors["rope_freqs.weight"] = 500 ** -(np.arange(9) / 9) / scaled
    if name == "phi4 mini":
        for kind in ("short", "long"):
            tensors[f"rope_factors_{kind}.weight"] = np.array(families.LONGROPE[f"{kind}_factor"])
    if architecture == "gemma4":
        tensors["rope_freqs.weight"] = np.array([1] * 5 + [1e30] * 15)
    return metadata, tensors


def from_file(folder, metadata, tensors):
    return logits(read_gguf(gguf_files.write(folder / "model.gguf", metadata, tensors)).graph)


@pytest.mark.parametrize("name", CASES)
def test_logits_are_those_of_the_checkpoint(name, tmp_path):
    found = from_file(tmp_path, *translated(name, tmp_path))
    expected = logits(read_graph(read_checkpoint(tmp_path)))
    # Llama 3's frequencies and Mamba's rates are rounded otherwise, and Qwen3.5's heads are reordered.
    rounded = name.startswith(("llama3", "qwen3.5", "granite4 hybrid"))
    np.testing.assert_allclose(found, expected, 0, 0.01 if rounded else 0)


@pytest.mark.parametrize("name", ["llama3", "gemma4", "qwen3.5 moe"])
def test_fused_tensors_change_nothing(name, tmp_path):
    metadata, tensors = translated(name, tmp_path)
    expected, count = from_file(tmp_path, metadata, tensors), len(tensors)
    for key in list(tensors):
        if ".attn_v." in key:
            three = [tensors.pop(key.replace("_v.", f"_{each}.")) for each in "qkv"]
            tensors[key.replace("_v.", "_qkv.")] = np.concatenate(three)
        elif "_gate_exps" in key:
            both = tensors.pop(key), tensors.pop(key.replace("gate", "up"))
            tensors[key.replace("gate", "gate_up")] = np.concatenate(both, axis=1)
        elif ".ssm_beta." in key:
            for first, second, fused in (
                ("attn_qkv", "attn_gate", "attn_qkv_gate"),
                ("ssm_beta", "ssm_alpha", "ssm_beta_alpha"),
            ):
                both = [tensors.pop(key.replace("ssm_beta", each)) for each in (first, second)]
                tensors[key.replace("ssm_beta", fused)] = np.concatenate(both)
    assert len(tensors) < count
    np.testing.assert_array_equal(from_file(tmp_path, metadata, tensors), expected)


def test_the_first_files_of_mixtral_have_a_tensor_for_each_expert(tmp_path):
    metadata, tensors = translated("mixtral moe", tmp_path)
    expected = from_file(tmp_path, metadata, tensors)
    for key in [key for key in tensors if "_exps" in key]:
        tensors |= {key.replace("_exps", f".{i}"): each for i, each in enumerate(tensors.pop(key))}
    np.testing.assert_array_equal(from_file(tmp_path, metadata, tensors), expected)


def test_a_layer_that_drafts_is_left_out(tmp_path):
    metadata, tensors = translated("qwen3.5", tmp_path)
    expected = from_file(tmp_path, metadata, tensors)
    metadata |= {
        "qwen35.block_count": 4,
        "qwen35.nextn_predict_layers": 1,
        "qwen35.full_attention_interval": 3,
    }
    metadata["qwen35.attention.recurrent_layers"] = [True, False, True, False]
    tensors |= {"blk.3.attn_norm.weight": np.ones(78), "blk.3.nextn.enorm.weight": np.ones(78)}
    np.testing.assert_array_equal(from_file(tmp_path, metadata, tensors), expected)


@pytest.mark.parametrize("dtype", ["F16", "BF16", "Q8_0", "Q4_1", "MXFP4"])
def test_rows_are_moved_with_no_change_to_their_values(dtype, tmp_path):
    tiny.save(tmp_path, hidden_size=64)
    graph = read_gguf(gguf_files.save(tmp_path / "model.gguf", tmp_path, dtype)).graph
    kind, original = gguf.GGMLQuantizationType[dtype], read_graph(read_checkpoint(tmp_path))
    for found, weight in zip(graph.matrices[:3], original.matrices[:3], strict=True):
        assert (found.dtype, found.nbytes) == (dtype, found.read().nbytes)
        np.testing.assert_array_equal(
            floats(found), gguf.dequantize(gguf.quantize(floats(weight), kind), kind)
        )


@pytest.mark.parametrize("name", ["qwen2", "gemma4", "gemma4 moe", "qwen3.5 moe"])
def test_blocks_pass_through_gates_stacks_and_tables_like_their_floats(name, tmp_path):
    metadata, tensors = translated(name, tmp_path)
    metadata[f"{CASES[name][0]}.embedding_length"], kind = 64, gguf.GGMLQuantizationType.Q8_0
    for key, array in tensors.items():
        array = tensors[key] = array[tuple(slice(64 if size == 78 else None) for size in array.shape)]
        if array.ndim > 1 and array.shape[-1] == 64:
            tensors[key] = gguf.dequantize(gguf.quantize(np.float32(array), kind), kind)
    plain, blocks = (
        read_gguf(gguf_files.write(tmp_path / f"{dtype}.gguf", metadata, tensors, dtype)).graph
        for dtype in ("F32", "Q8_0")
    )
    assert {weight.dtype for weight in blocks.matrices} == {"F32", "Q8_0"}
    for found, expected in zip(blocks.matrices, plain.matrices, strict=True):
        np.testing.assert_array_equal(floats(found), floats(expected))
    # Rounded activations change a few rows' experts, and those rows by much.
    gaps = np.linalg.norm(logits(blocks) - logits(plain), axis=1) / np.linalg.norm(logits(plain), axis=1)
    assert 0 < np.median(gaps) < 0.1


def test_the_sibling_is_found_from_the_metadata(tmp_path):
    sizes = {"hidden_size": 960, "num_hidden_layers": 32, "intermediate_size": 1, "head_dim": 2}
    metadata, tensors = gguf_files.translate(tiny.save(tmp_path, **sizes, tie_word_embeddings=True))
    tensors["token_embd.weight"] = np.zeros((49152, 540), np.uint8), "Q4_0"
    model = read_gguf(gguf_files.write(tmp_path / "model.gguf", metadata, tensors))
    assert sibling(model.config) == "HuggingFaceTB/SmolLM2-135M-Instruct"
