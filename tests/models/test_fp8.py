"""FP8 safetensors on the cpu engine, against the weights that they stand for."""

import re
from copy import deepcopy
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from huggingface_hub import snapshot_download
from support import drafts, encoder_decoders, families, fp8, mtp, tiny
from transformers import AutoModelForCausalLM, AutoTokenizer, FineGrainedFP8Config

import forerun
from forerun.decoding.engine import Rows, chain_parents
from forerun.engines.cpu.engine import CpuEngine
from forerun.engines.cpu.machine import start_machine
from forerun.engines.cuda.coverage import require_covered
from forerun.errors import ForerunError, UnsupportedError
from forerun.models.checkpoint import read_checkpoint
from forerun.models.derived import floats
from forerun.models.families import expected_tensors, read_graph

pytestmark = pytest.mark.filterwarnings("error:Ignoring unknown fields")

TOKENS = np.random.default_rng(0).integers(0, 259, 40).tolist()
UP = "model.layers.0.mlp.up_proj.weight"
SAMPLED = {"max_tokens": 10, "temperature": 1, "seed": 1, "logprobs": True}


@pytest.fixture(scope="module")
def ragged(tmp_path_factory):
    """Several blocks each way, the last of them short."""
    sizes = {"hidden_size": 300, "intermediate_size": 390, "num_hidden_layers": 1}
    return tiny.save(tmp_path_factory.mktemp("ragged"), dtype=np.float32, **sizes)


def graph(folder):
    return read_graph(read_checkpoint(folder))


def matrices(folder):
    found = []
    for part in graph(folder).parts:
        found += [*part.tables, *(each.weight for each in part.projections)]
        found += [weight for each in part.mixtures for weight in each.matrices()]
    return found


def logits(folder, bits=None):
    engine = CpuEngine(graph(folder), start_machine(2), bits)
    return engine.run([Rows(engine.open(), TOKENS, chain_parents(len(TOKENS)), len(TOKENS))])[0].rows


def error(found, expected):
    return np.median(np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1))


def transformers_logits(folder, **options):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)
    with torch.no_grad():
        return model(torch.tensor([TOKENS])).logits[0].numpy()


def check_same_weights(stored, plain):
    pairs = list(zip(matrices(stored), matrices(plain), strict=True))
    assert sum(ours.dtype == "FP8" for ours, _ in pairs) > len(pairs) / 2
    for ours, theirs in pairs:
        assert ours.nbytes == ours.read().nbytes
        assert np.array_equal(floats(ours), floats(theirs))


@pytest.mark.parametrize("form", fp8.FORMS)
def test_each_form_has_its_dequantized_weights_and_their_logits(ragged, tmp_path, form):
    stored, plain = fp8.save(ragged, tmp_path, form)
    check_same_weights(stored, plain)
    assert error(logits(stored), transformers_logits(plain)) < 0.001


@pytest.mark.parametrize("form", ["qwen3", "ue8m0", "ministral3"])
def test_transformers_reads_the_same_weights_from_the_same_file(tmp_path, form):
    """It dequantizes only whole blocks."""
    sizes = {"hidden_size": 256, "intermediate_size": 384, "num_attention_heads": 4, "head_dim": 64}
    stored, _ = fp8.save(tiny.save(tmp_path / "source", dtype=np.float32, **sizes), tmp_path, form)
    expected = transformers_logits(stored, quantization_config=FineGrainedFP8Config(dequantize=True))
    assert error(logits(stored), expected) < 0.001


@pytest.mark.parametrize(
    ("name", "form"),
    [
        *((name, "low blocks") for name in families.ALL if "gpt" not in families.ALL[name]["model_type"]),
        *(
            (name, form)
            for name in ("gemma4 moe", "granite3 moe")
            for form in ("ue8m0", "ministral3", "channels")
        ),
    ],
)
def test_scales_follow_their_rows_through_split_projections_and_stacks_of_experts(tmp_path, name, form):
    stored, plain = fp8.save(families.saved(name), tmp_path, form)
    check_same_weights(stored, plain)
    assert error(logits(stored), logits(plain)) < 0.002


def test_an_encoder_decoder_and_tables_may_be_in_fp8_too(ragged, tmp_path):
    check_same_weights(*fp8.save(encoder_decoders.saved("t5"), tmp_path / "t5", "channels"))
    stored, plain = fp8.save(ragged, tmp_path / "tables", kept=re.compile("^$"))
    assert {each.dtype for each in matrices(stored)} == {"FP8"}
    assert error(logits(stored), logits(plain)) < 0.001


def test_the_weights_take_about_their_stored_size(tmp_path):
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "head_dim": 64, "num_hidden_layers": 1}
    stored, _ = fp8.save(
        tiny.save(tmp_path / "source", **sizes), tmp_path, "ministral3", kept=re.compile("^$")
    )
    engine, size = CpuEngine(graph(stored), start_machine(1)), (stored / "model.safetensors").stat().st_size
    table = graph(stored).embedding.nbytes
    assert size < engine.pass_bytes + table <= engine.read_weights() + table < 1.06 * size


@pytest.mark.parametrize("bits", [4, 5])
def test_rounding_starts_from_the_dequantized_weights(ragged, tmp_path, isa, bits):
    stored, plain = fp8.save(ragged, tmp_path, "low blocks")
    assert logits(stored, bits).tobytes() == logits(plain, bits).tobytes()


@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
def test_a_self_draft_changes_no_token(ragged, tmp_path, quantize):
    stored, _ = fp8.save(ragged, tmp_path)
    with forerun.load(stored, engine="cpu", draft="quantized", quantize=quantize, threads=1) as model:
        reply = model.generate(TOKENS, draft_tokens=3, **SAMPLED)
        assert tiny.exact(reply) == tiny.exact(model.generate(TOKENS, speculate=False, **SAMPLED))
    assert reply.stats.accepted


@pytest.mark.parametrize(("family", "width"), [(mtp.DENSE, 256), (mtp.SPARSE, 78)])
def test_the_checkpoints_own_head_may_be_in_fp8(tmp_path, monkeypatch, family, width):
    drafts.unquantized(monkeypatch)
    found = []
    with mtp.variant(family, hidden_size=width) as name:
        for folder in fp8.save(mtp.inside(name, tmp_path / "source"), tmp_path, "qwen3.5"):
            with forerun.load(folder, threads=1) as model:
                found.append(np.stack([each.logprobs for each in drafts.predictions(model)]))
    assert 0 < np.abs(found[0] - found[1]).max() < 0.02


@pytest.mark.real
@pytest.mark.large
@pytest.mark.parametrize("form", ["qwen3", "ministral3", "channels"])
def test_real_weights_agree_with_transformers(tmp_path, form):
    source = snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.safetensors"]
    )
    stored, plain = fp8.save(Path(source), tmp_path, form)
    prompt = AutoTokenizer.from_pretrained(source).encode("The sky is blue because")
    settings = SAMPLED | {"max_tokens": 60}
    with forerun.load(stored, engine="cpu", draft="quantized") as model:
        reply = model.generate(prompt, **settings)
        assert tiny.exact(reply) == tiny.exact(model.generate(prompt, speculate=False, **settings))
    with torch.no_grad():
        reference = AutoModelForCausalLM.from_pretrained(plain, dtype=torch.float32)
        rows = reference(torch.tensor([[*prompt, *reply.token_ids]])).logits[0].log_softmax(-1)
    pairs = zip(reply.logprobs, rows[len(prompt) - 1 : -1], strict=True)
    assert np.mean([abs(each.logprob - row[each.token_id].item()) for each, row in pairs]) < 0.005


def with_last(name, value):
    def edit(tensors):
        tensors[name].reshape(-1)[-1] = value

    return edit


def retyped(name, dtype):
    return lambda tensors: tensors.update({name: tensors[name].astype(dtype)})


@pytest.mark.parametrize("quantize", [None, "int4"])
@pytest.mark.parametrize(
    ("form", "edit", "cause"),
    [
        ("qwen3", with_last(UP, np.nan), "NaN or infinite"),
        ("qwen3", with_last(UP, -np.nan), "NaN or infinite"),
        ("qwen3", with_last(f"{UP}_scale_inv", np.inf), "NaN or infinite"),
        ("ue8m0", with_last(f"{UP}_scale_inv", np.nan), "NaN or infinite"),
        ("qwen3", lambda tensors: tensors.pop(f"{UP}_scale_inv"), "up_proj.weight' has no scales"),
        ("qwen3", lambda tensors: tensors.update({f"{UP}_scale": np.ones(1)}), "no use for .*weight_scale'"),
        ("qwen3", retyped(UP, np.float32), "no use for .*weight_scale_inv"),
        ("qwen3", retyped(UP, ml_dtypes.float8_e5m2), "up_proj.weight', which is F8_E5M2"),
        ("qwen3", retyped(f"{UP}_scale_inv", np.int32), "scale_inv', which is I32"),
        ("qwen3", lambda tensors: tensors.update({f"{UP}_scale_inv": np.ones((3, 4), "f4")}), "shape .3, 4."),
        ("modelopt", lambda tensors: tensors.update({"lm_head.pre_quant_scale": np.ones(300)}), "pre_quant"),
    ],
)
def test_bad_tensors_are_named_at_load(ragged, tmp_path, form, edit, cause, quantize):
    with pytest.raises(ForerunError, match=cause):
        forerun.load(fp8.save(ragged, tmp_path, form, edit)[0], engine="cpu", quantize=quantize, threads=1)


@pytest.mark.parametrize("matrix", ["gate", "up", "down"])
def test_a_layer_with_only_some_experts_in_fp8_is_refused_by_its_types(tmp_path, matrix):
    kept = re.compile(rf"embed|lm_head|\.gate\.|experts\.3\.{matrix}_proj")
    with pytest.raises(ForerunError, match="mixes F32 and FP8 among the experts of one layer"):
        forerun.load(fp8.save(families.saved("qwen3 moe"), tmp_path, kept=kept)[0], threads=1)


def compressed(**fields):
    config = deepcopy(fp8.FORMS["channels"].config)
    config["config_groups"]["group_0"]["weights"] |= fields
    return config


TWO_BLOCKS = {
    str(size): {"weights": {"type": "float", "block_structure": [size, 128]}} for size in (100, 128)
}


@pytest.mark.parametrize(
    ("method", "field"),
    [
        ({"quant_method": "awq"}, "quant_method"),
        (fp8.QWEN | {"fmt": "e5m2"}, "fmt"),
        (fp8.QWEN | {"expert_dtype": "fp4"}, "expert_dtype"),
        (fp8.QWEN | {"weight_block_size": [1, 32]}, "weight_block_size"),
        (fp8.QWEN | {"weight_block_size": 128}, "weight_block_size"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "quant_algo"),
        (compressed() | {"format": "pack-quantized"}, "format"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config.format"),
        (compressed() | {"transform_config": {"config_groups": {"R1": {}}}}, "transform_config"),
        (compressed() | {"config_groups": TWO_BLOCKS}, "config_groups"),
        (compressed() | {"config_groups": {"FP8_DYNAMIC": ["Linear"]}}, "config_groups"),
        (compressed(type="int"), "weights.type"),
        (compressed(num_bits=4), "weights.num_bits"),
        (compressed(symmetric=False), "weights.symmetric"),
        (compressed(strategy="group", group_size=32), "weights.strategy"),
    ],
)
def test_another_scheme_is_left_to_transformers_by_its_config_alone(method, field):
    with pytest.raises(UnsupportedError, match=f"sets quantization_config.*{field} to"):
        expected_tensors(tiny.CONFIG | {"quantization_config": method})


def test_so_are_transposed_matrices_and_a_gpu(ragged, tmp_path):
    with pytest.raises(UnsupportedError, match="sets quantization_config to"):
        expected_tensors(families.ALL["gpt2"] | {"quantization_config": fp8.QWEN})
    with pytest.raises(UnsupportedError, match="cuda engine cannot read FP8"):
        require_covered(graph(fp8.save(ragged, tmp_path)[0]))
