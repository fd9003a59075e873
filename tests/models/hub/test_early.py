"""What a config, a tokenizer or a header can tell is refused before any weight is downloaded."""

import re

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch
from support import encoder_decoders, fp8, gguf_files, tiny
from support.hub import MAIN, NAME, contents

import forerun
from forerun import ForerunError
from forerun.loading import drafters, room
from forerun.loading.progress import Progress
from forerun.tools.batch.identity import find_target

SIZES = {"hidden_size": 96, "intermediate_size": 128, "head_dim": 16}
ENGINES = pytest.mark.parametrize("engine", ["auto", "transformers"])
GGUF, TAGGED = "tiny-F16.gguf", f"{NAME}:F16"


@pytest.fixture
def publish(hub, tmp_path):
    def publish(**fields):
        hub.commits[MAIN] = contents(tiny.save(tmp_path / "source", **SIZES | fields))
        return hub.commits[MAIN]

    return publish


@pytest.fixture
def publish_gguf(hub, tmp_path):
    def publish(**changes):
        path = gguf_files.save(tmp_path / GGUF, tiny.save(tmp_path / "source", **SIZES), "F16", **changes)
        hub.commits[MAIN] = {GGUF: path.read_bytes()}

    return publish


@pytest.fixture
def refusal(hub, caplog):
    def refusal(model=NAME, **options):
        with pytest.raises(ForerunError) as caught:
            forerun.load(model, threads=1, **options)
        assert (weights(hub), "Downloading" in caplog.text, "\n" in str(caught.value)) == ([], False, False)
        return str(caught.value)

    return refusal


def weights(hub):
    return [file for file in hub.fetched if file.endswith((".safetensors", ".gguf", ".bin"))]


def set_free(monkeypatch, size):
    monkeypatch.setattr(room, "free_memory", lambda: size)


@ENGINES
@pytest.mark.parametrize("shards", [1, 3])
def test_a_sound_model_passes_and_is_announced_once(hub, publish, caplog, engine, shards):
    publish(shards=shards)
    assert len(forerun.load(NAME, engine=engine, threads=1).generate("hi", max_tokens=2).token_ids) == 2
    assert (len(weights(hub)), caplog.text.count("Downloading")) == (shards, 1)


MLX = {"group_size": 64, "bits": 4}
SMALL_BLOCKS = fp8.QWEN | {"weight_block_size": [1, 32]}  # which only transformers reads


@pytest.mark.parametrize(
    ("method", "cause"),
    [
        ({"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm"}, "'awq'.*pip install"),
        ({"quant_method": "gptq", "bits": 4, "group_size": 128}, "'gptq'.*pip install"),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "'bitsandbytes'.*pip install"),
        ({"load_in_8bit": True}, "'bitsandbytes'.*pip install"),
        ({"quant_method": "compressed-tensors", "config_groups": {}}, "'compressed-tensors'.*pip install"),
        (SMALL_BLOCKS, "'fp8'.*pip install accelerate"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "'modelopt'.*does not know"),
    ],
    ids=["awq", "gptq", "bitsandbytes", "old bitsandbytes", "compressed", "fp8", "nvfp4"],
)
def test_a_quantization_that_cannot_run_here_names_what_it_needs(
    publish, refusal, monkeypatch, method, cause
):
    # peft, which other tests need, brings accelerate along.
    monkeypatch.setattr(
        "transformers.quantizers.quantizer_finegrained_fp8.is_accelerate_available", lambda: False
    )
    publish(quantization_config=method)
    assert re.search(cause, refusal())


@ENGINES
@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"quantization": MLX}, "quantized for MLX"),
        ({"quantization": MLX, "quantization_config": MLX}, "quantized for MLX"),
        ({"dtype": ml_dtypes.float8_e4m3fn, "shards": 2}, "quantized to F8_E4M3"),
        ({"model_type": "unheard_of"}, "'unheard_of' is no language model"),
        ({"generation": {"guidance_scale": 3}}, "sets guidance_scale"),
    ],
    ids=["old mlx", "mlx", "undeclared", "architecture", "generation config"],
)
def test_what_no_engine_runs(publish, refusal, engine, fields, cause):
    publish(**fields)
    assert cause in refusal(engine=engine)


@ENGINES
@pytest.mark.parametrize(
    ("file", "cause"),
    [
        ("tokenizer.json", "tokenizer"),
        ("chat_template.jinja", "zero bytes"),
        ("model.safetensors", "malformed"),
    ],
)
def test_a_file_of_zeros(publish, refusal, engine, file, cause):
    publish()[file] = bytes(1000)
    assert cause in refusal(engine=engine)


def test_a_shard_that_was_uploaded_in_part(publish, refusal):
    files = publish(shards=2)
    files["model-1.safetensors"] = files["model-1.safetensors"][:-1]
    assert f"{NAME}/model-1.safetensors is malformed" in refusal()


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda tensors: tensors.pop("model.norm.weight"), "they lack model.norm.weight"),
        (lambda tensors: tensors.update({"x" * 2**17: np.ones(1)}), "no use for 'xxx"),
    ],
    ids=["missing", "in a long header"],
)
def test_tensors_that_do_not_fit_the_config(publish, refusal, edit, cause):
    publish(edit=edit, shards=2)
    assert cause in refusal()


@ENGINES
def test_a_tensor_of_another_shape(publish, refusal, engine):
    publish(edit=lambda tensors: tensors.update({"model.norm.weight": np.ones(95)}), shards=2)
    assert "model.norm.weight has the shape (95,), not (96,)" in refusal(engine=engine)


def test_a_config_that_transformers_cannot_build(publish, refusal):
    publish(hidden_act="unheard_of")
    assert "transformers cannot build the model: 'unheard_of'" in refusal()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"context_length": 401}, "context_length is 401"),
        ({"context_length": 401, "engine": "transformers"}, "context_length is 401"),
        ({"kv_cache_dir": "kept"}, "kv_cache_dir needs the cpu engine"),
    ],
)
def test_options_that_the_model_cannot_meet(publish, refusal, options, cause):
    publish(**({"hidden_act": "mish"} if "kv_cache_dir" in options else {}))
    assert cause in refusal(**options)


@pytest.mark.parametrize("name", [NAME, TAGGED])
@pytest.mark.parametrize(("free", "quantize"), [(300_000, "int8"), (150_000, "int4")])
def test_a_model_that_will_not_fit_names_the_quantization_that_does(
    publish, publish_gguf, refusal, monkeypatch, name, free, quantize
):
    (publish if name == NAME else publish_gguf)()
    set_free(monkeypatch, free)
    assert re.search(f"needs 345 kB of memory, .*--quantize {quantize}", refusal(name))
    assert forerun.load(name, quantize=quantize, threads=1).generate("hi", max_tokens=1).token_ids
    with pytest.raises(ForerunError, match=f"--quantize {quantize}"):
        forerun.load(name)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({}, "345 kB of memory, .*a GGUF file of well under 50 kB"),
        ({"quantization_config": SMALL_BLOCKS}, "a smaller model"),
    ],
)
def test_or_else_a_smaller_file_and_no_package(publish, refusal, monkeypatch, fields, cause):
    publish(shards=2, **fields)
    set_free(monkeypatch, 50_000)
    assert re.search(cause, refusal())


def test_fp8_is_judged_by_its_stored_size_and_by_the_shapes_of_its_scales(
    hub, refusal, monkeypatch, tmp_path
):
    def misshape(tensors):
        tensors["model.layers.0.mlp.up_proj.weight_scale_inv"] = np.ones((2, 2), np.float32)

    source = tiny.save(tmp_path / "source", **SIZES)
    hub.commits[MAIN] = contents(fp8.save(source, tmp_path / "bad", edit=misshape)[0])
    assert "has the shape (2, 2)" in refusal()
    hub.commits[MAIN] = contents(fp8.save(source, tmp_path)[0])
    set_free(monkeypatch, 200_000)
    assert re.search("needs 2[0-4][0-9] kB of memory, .*--quantize int", refusal())
    set_free(monkeypatch, 250_000)
    assert forerun.load(NAME, engine="cpu", threads=1).generate("hi", max_tokens=1).token_ids


@ENGINES
def test_pickled_weights_are_judged_by_their_size(hub, refusal, monkeypatch, tmp_path, engine):
    files = contents(encoder_decoders.saved("t5"))
    torch.save(safetensors.torch.load(files.pop("model.safetensors")), tmp_path / "pickle")
    hub.commits[MAIN] = files | {"pytorch_model.bin": (pickle := (tmp_path / "pickle").read_bytes())}
    set_free(monkeypatch, len(pickle) // 2)
    assert "of memory" in refusal(engine=engine)
    set_free(monkeypatch, 2 * len(pickle))
    assert forerun.load(NAME, engine=engine, draft="lookup", threads=1).generate([5], max_tokens=1).token_ids


def test_a_batch_checks_the_memory_first(hub, publish, monkeypatch, tmp_path):
    publish()
    set_free(monkeypatch, 50_000)
    with pytest.raises(ForerunError, match="of memory"):
        find_target({"model": NAME, "revision": None}, Progress())
    assert weights(hub) == []
    assert find_target({"model": NAME, "revision": None}, Progress(), runs_here=False).engine == "cpu"


# Llama 3's frequencies are a tensor, whose values its config needs.
def with_frequencies(tensors):
    tensors["rope_freqs.weight"] = np.ones(8)


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [
        ({"general.architecture": "mamba"}, "has the architecture 'mamba'"),
        ({"tokenizer.ggml.pre": "unheard-of"}, "has the pre-tokenizer 'unheard-of'"),
        ({"llama.unheard_of": 2}, "sets llama.unheard_of"),
        ({"llama.feed_forward_length": 64}, "has the shape"),
        ({"general.sampling.mirostat": 2}, "mirostat"),
        ({"general.description": "x" * 2**21, "general.type": "adapter"}, "a LoRA adapter"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_gguf_file_is_judged_by_its_header(hub, publish_gguf, refusal, metadata, cause):
    publish_gguf(metadata=metadata, edit=with_frequencies)
    hub.commits[MAIN][GGUF] += bytes(2**24)
    assert re.search(f"{NAME}/{GGUF}.*{cause}", refusal(TAGGED))
    assert hub.sent < 2**23


def test_a_mirror_without_ranges_only_puts_off_what_needs_them(hub, publish_gguf):
    publish_gguf(edit=with_frequencies)
    hub.ranges = False
    assert forerun.load(TAGGED, threads=1).generate("hi", max_tokens=1).token_ids


def test_every_part_of_a_split_file_counts(hub, refusal, monkeypatch, tmp_path):
    (parts := tmp_path / "parts").mkdir()
    gguf_files.save(parts / GGUF, tiny.save(tmp_path / "source", **SIZES), "F16", split_max_tensors=8)
    hub.commits[MAIN] = contents(parts)
    set_free(monkeypatch, 50_000)
    assert (len(hub.commits[MAIN]), "needs 345 kB" in refusal(TAGGED)) == (3, True)


def test_a_named_drafter_must_fit_beside_the_target(publish, refusal, monkeypatch, tmp_path):
    publish()
    set_free(monkeypatch, 400_000)
    assert "the target leaves only 55 kB" in refusal(tmp_path / "source", draft=NAME)


@pytest.mark.parametrize("cause", ["too little memory", "too slow", "out of proportion"])
def test_auto_downloads_no_sibling_that_will_not_fit_or_pay(hub, publish, monkeypatch, tmp_path, cause):
    publish()
    monkeypatch.setattr(drafters, "sibling", lambda config: NAME)
    target = tiny.save(tmp_path / "target", **SIZES, num_hidden_layers=1 if cause == "too slow" else 8)
    if cause == "too little memory":
        monkeypatch.setattr(drafters, "free_memory", lambda: 100_000)
    if cause == "out of proportion":
        hub.claimed_sizes["model.safetensors"] = 2 * 10**9
    for _ in range(2):
        hub.requests.clear()
        with pytest.warns(UserWarning, match=f"Drafting without {NAME}: .*{cause}"):
            assert forerun.load(target, threads=1)._frontend.pair.draft.name == "lookup"
    assert weights(hub) == []
    assert cause != "out of proportion" or hub.requests == []


def test_auto_downloads_one_that_will(publish, monkeypatch, tmp_path):
    publish()
    monkeypatch.setattr(drafters, "sibling", lambda config: NAME)
    model = forerun.load(tiny.save(tmp_path / "target", **SIZES, num_hidden_layers=8), threads=1)
    assert model._frontend.pair.draft.name == "tiny at 5 bits and lookup"
