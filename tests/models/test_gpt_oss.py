"""gpt-oss as it is published: its experts in MXFP4, in safetensors or in GGUF."""

import warnings

import gguf
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from support import adapters, families, gguf_files
from support.blocks import random_blocks
from support.graphs import ending_in
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import forerun
from forerun import ForerunError
from forerun.decoding.engine import Rows, chain_parents
from forerun.engines.cpu.engine import CpuEngine
from forerun.engines.cpu.machine import start_machine
from forerun.engines.cuda.coverage import require_covered
from forerun.errors import UnsupportedError
from forerun.models import graph as op
from forerun.models.checkpoint import read_checkpoint
from forerun.models.derived import constant, floats
from forerun.models.families import build_graph, expected_tensors, read_graph
from forerun.models.fields import Tensors
from forerun.models.gguf.model import read_gguf
from forerun.models.heads.published import published_head
from forerun.models.zeros import refuse_holes

pytestmark = pytest.mark.filterwarnings("error")

NAME, MXFP4 = "gpt-oss moe", {"quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": []}}
CONFIG = families.ALL[NAME] | {"hidden_size": 64, "intermediate_size": 96}
TWENTY_B = MXFP4 | {
    "model_type": "gpt_oss", "vocab_size": 201088, "hidden_size": 2880, "intermediate_size": 2880,
    "num_hidden_layers": 24, "num_attention_heads": 64, "num_local_experts": 32, "experts_per_token": 4,
    "initial_context_length": 4096,
}  # fmt: skip
KEYS = {
    "expert_count": 7, "expert_feed_forward_length": 96, "attention.sliding_window": 9,
    "attention.layer_norm_rms_epsilon": 1e-5, "rope.freq_base": 150_000.0, "rope.scaling.type": "yarn",
    "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 250,
}  # fmt: skip
TOKENS = np.random.default_rng(0).integers(0, 259, 40).tolist()


def packed(folder, edit=len):
    def fill(tensors):
        rng = np.random.default_rng(0)
        tensors.clear()
        for name, shape in expected_tensors(CONFIG | MXFP4).items():
            if name.endswith(("_blocks", "_scales")):
                tensors[name] = rng.integers(*(120, 124) if "scales" in name else (0, 256), shape, np.uint8)
            else:
                spread = 1.2 * shape[-1] ** -0.5
                tensors[name] = rng.normal("norm" in name, spread, shape).astype(np.float32)
        edit(tensors)

    return families.edited(NAME, folder, fill, CONFIG | MXFP4 | {"swiglu_limit": 7.0})


def dequantized(source, folder):
    """By transformers' own function."""

    def fill(tensors):
        tensors.clear()
        tensors |= load_file(source / "model.safetensors")
        for name in [name.removesuffix("_blocks") for name in tensors if name.endswith("_blocks")]:
            both = (torch.from_numpy(tensors.pop(f"{name}_{part}")) for part in ("blocks", "scales"))
            tensors[name] = convert_moe_packed_tensors(*both, dtype=torch.float32).numpy()

    return families.edited(NAME, folder, fill, CONFIG | {"swiglu_limit": 7.0})


def graph_of(folder):
    return read_graph(read_checkpoint(folder))


def logits(graph, tokens=TOKENS):
    engine = CpuEngine(graph, start_machine(2))
    return engine.run([Rows(engine.open(), tokens, chain_parents(len(tokens)), len(tokens))])[0].rows


def experts(graph):
    return [weight for mixture in graph.mixtures for weight in mixture.matrices()]


def test_packed_experts_have_transformers_values_and_keep_their_size(tmp_path):
    source = packed(tmp_path / "packed")
    graph, plain = graph_of(source), graph_of(dequantized(source, tmp_path / "plain"))
    for found, expected in zip(experts(graph), experts(plain), strict=True):
        assert (found.dtype, found.nbytes, found.read().nbytes) == ("MXFP4", *[64 * 96 * 17 // 32] * 2)
        np.testing.assert_array_equal(floats(found), floats(expected))
    gaps = np.linalg.norm(logits(graph) - logits(plain), axis=1) / np.linalg.norm(logits(plain), axis=1)
    assert 0 < np.median(gaps) < 0.03


def test_its_attention_takes_an_adapter_beside_the_packed_experts(tmp_path):
    source = packed(tmp_path / "packed")
    with warnings.catch_warnings(action="ignore"):
        plain = dequantized(source, tmp_path / "plain")
        adapters.trained(plain, lora := tmp_path / "lora", target_modules=["v_proj"], lora_alpha=30)
    found, expected, without = (
        np.array([each.logprob for each in forerun.load(base, adapter=adapter).score(TOKENS[:1], TOKENS[1:])])
        for base, adapter in ((source, lora), (plain, lora), (source, None))
    )
    assert np.median(abs(found - expected)) < 0.05 < np.median(abs(found - without))


@pytest.mark.parametrize("truncate", [None, False, True])
def test_a_gguf_file_gives_the_checkpoints_bits(tmp_path, truncate):
    """Files without the key are older conversions of the published models."""
    graph = graph_of(source := packed(tmp_path / "packed"))

    def without_experts(tensors):
        for name in [name for name in tensors if ".experts." in name or "sinks" in name]:
            stored[name] = tensors.pop(name)

    stored, keys = {}, KEYS | {"rope.scaling.yarn_truncate": truncate}
    metadata, tensors = gguf_files.translate(packed(tmp_path / "rest", without_experts), "gpt-oss", keys)
    tensors = {name.replace("ffn_norm", "post_attention_norm"): each for name, each in tensors.items()}
    for layer, mixture in enumerate(graph.mixtures):
        own = {name.rpartition(".")[2]: each for name, each in stored.items() if f".{layer}." in name}
        both = own["gate_up_proj_bias"]
        tensors[f"blk.{layer}.attn_sinks.weight"] = own["sinks"]
        for name, weights, bias in (
            ("gate", mixture.gates, both[:, ::2]),
            ("up", mixture.ups, both[:, 1::2]),
            ("down", mixture.downs, own["down_proj_bias"]),
        ):
            tensors[f"blk.{layer}.ffn_{name}_exps.weight"] = np.stack([w.read() for w in weights]), "MXFP4"
            tensors[f"blk.{layer}.ffn_{name}_exps.bias"] = bias
    file = gguf_files.write(source / "model.gguf", metadata, tensors)
    assert np.array_equal(logits(read_gguf(file).graph), logits(graph)) == (not truncate)


def test_the_published_config_plans_at_the_size_of_its_files_and_finds_its_head():
    graph = build_graph(TWENTY_B, Tensors(None))
    assert sum(weight.nbytes for weight in experts(graph)) == 24 * 32 * 3 * 2880 * 2880 * 17 // 32
    assert graph.context_length == 131_072
    assert published_head(TWENTY_B, "", ["copy"]) == "z-lab/gpt-oss-20b-DFlash"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "quant_method.*bitsandbytes"),
        ({"quantization_config": {"bits": 4, "group_size": 32}}, "quantization_config.quant_method"),
        ({"hidden_size": 2900}, "rows of 2900 weights"),
        ({"hidden_act": "gelu"}, "hidden_act"),
    ],
)
def test_another_quantization_or_gate_is_refused_by_name(fields, message):
    with pytest.raises(ForerunError, match=message):
        expected_tensors(TWENTY_B | fields)


def test_the_cuda_engine_refuses_sinks():
    with pytest.raises(UnsupportedError, match="attention sinks"):
        require_covered(graph_of(families.saved(NAME)))


@pytest.mark.parametrize(
    ("change", "message"),
    [(lambda each: each | 255, "NaN or infinite"), (lambda each: each.astype(np.int8), "I8, and not as U8")],
)
def test_damaged_exponents_are_refused(tmp_path, change, message):
    name = "model.layers.1.mlp.experts.down_proj_scales"
    with pytest.raises(ForerunError, match=message):
        logits(graph_of(packed(tmp_path, lambda tensors: tensors.update({name: change(tensors[name])}))))


def test_a_hole_among_the_packed_experts_is_found(tmp_path):
    tensors = read_checkpoint(packed(tmp_path)).tensors
    refuse_holes(tensors.values(), bool, gains_may_be_zero=False)
    torn = tensors["model.layers.0.mlp.experts.down_proj_blocks"]
    with torn.file.open("r+b") as file:
        file.seek(torn.offset + 48 * 10 + 20)
        file.write(bytes(4096))
    with pytest.raises(ForerunError, match="are zeros"):
        refuse_holes(tensors.values(), bool, gains_may_be_zero=False)


@pytest.mark.parametrize("row", [0, 1], ids=["gate", "up"])
def test_the_limit_hides_no_infinite_weight(tmp_path, row):
    def damage(tensors):
        tensors["model.layers.1.mlp.experts.gate_up_proj"][:, 3, row] = np.inf

    assert np.isnan(logits(graph_of(families.edited(NAME, tmp_path, damage)))).all()


def test_every_finite_exponent_keeps_its_value_in_a_table_and_in_a_product(isa):
    weight = random_blocks("MXFP4", 253, 32)
    weight.read()[:, 0] = range(253)
    values = gguf.dequantize(weight.read(), gguf.GGMLQuantizationType.MXFP4)
    assert np.array_equal(logits(ending_in("x", [op.Embed(weight, "x")], 32, 253), range(253)), values)
    # 127 / 128 is rounded to 127 with a unit of 2^-7, so nothing but a subnormal product is inexact.
    picks = [op.Embed(constant(np.eye(32, dtype=np.float32) * np.float32(127 / 128)), "x")]
    found = logits(ending_in("y", [*picks, op.Linear("x", [op.Projection(weight, "y")])], 253, 32), range(32))
    assert np.array_equal(found, values.T * np.float32(127 / 128))
