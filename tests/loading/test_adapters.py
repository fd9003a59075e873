"""An adapter gives the model that peft runs, or is refused by name."""

import dataclasses
import json
import warnings

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file
from support import adapters, encoder_decoders, families, gguf_files, tiny

import forerun
from forerun import ForerunError
from forerun.models.adapter import config as adapter_config
from forerun.models.adapter.change import Change
from forerun.models.adapter.files import read_adapter
from forerun.models.adapter.merge import merged_checkpoint
from forerun.models.checkpoint import read_checkpoint
from forerun.models.derived import constant, floats

TEXT = np.random.default_rng(0).integers(3, 89, 24).tolist()
TABLES, AT = ["embed_tokens", "lm_head"], "base_model.model.model.layers.1.mlp.down_proj"
QUERIES = {"target_modules": ["q_proj"]}
# Each has a base and the fields of its LoraConfig. The qwen2 has biases and tied embeddings.
CASES = {
    "patterns": ("llama3", {
        "use_rslora": True, "rank_pattern": {"v_proj": 7}, "layers_to_transform": [1],
        "target_modules": ["v_proj", "up_proj"], "alpha_pattern": {r"layers\.[01]\.mlp.*": 11, "proj": 99},
    }),
    "dora": ("llama3", {"use_dora": True, "target_modules": [*TABLES, "o_proj"]}),
    "inputs first": ("gpt2", {"use_dora": True, "fan_in_fan_out": True, "bias": "all"}),
    "fused": ("phi3", {"init_lora_weights": "mica"}),
    "biases": ("qwen2", QUERIES | {"lora_bias": True, "bias": "lora_only"}),
    "tied tables": ("qwen2", {"target_modules": TABLES}),
    "tied embedding": ("qwen2", {"target_modules": TABLES[:1]}),
    "kept tied": ("qwen2", {"target_modules": TABLES[:1], "ensure_weight_tying": True}),
    "copies": ("qwen2", QUERIES | {"modules_to_save": ["embed_tokens", "norm"]}),
    "tied copies": ("qwen2", QUERIES | {"modules_to_save": TABLES[:1], "ensure_weight_tying": True}),
    "tokens": ("qwen2", QUERIES | {"trainable_token_indices": TEXT[:3]}),
    "new tokens": ("qwen2", QUERIES | {"vocab_size": 270, "trainable_token_indices": [*TEXT[:3], 269]}),
    "new tables": ("llama3", QUERIES | {"vocab_size": 270, "modules_to_save": TABLES}),
    "with eyes": ("gemma3 with eyes", QUERIES | {"loader": "AutoModelForImageTextToText"}),
}  # fmt: skip


def scores(model, **options):
    with forerun.load(model, threads=1, draft="lookup", **options) as loaded:
        return [each.logprob for each in loaded.score(TEXT[:1], TEXT[1:])]


def reference(model):
    with torch.no_grad():
        return model(input_ids=torch.tensor([TEXT])).logits[0].log_softmax(-1)[range(23), TEXT[1:]].numpy()


@pytest.mark.parametrize("case", CASES)
def test_each_kind_of_adapter_scores_as_in_peft(case, tmp_path):
    name, fields = CASES[case]
    expected = reference(adapters.trained(families.saved(name), tmp_path, **fields))
    assert np.abs(expected - reference(families.original(name))).max() > 0.1
    for engine in ("cpu", "transformers"):
        np.testing.assert_allclose(scores(tmp_path, engine=engine), expected, atol=0.01)


def test_an_encoder_decoder_takes_one_but_not_for_its_tables(tmp_path):
    base, loader = encoder_decoders.saved("t5"), "AutoModelForSeq2SeqLM"
    model = adapters.trained(base, tmp_path, loader, target_modules=["v", "wo"])
    with torch.no_grad():
        rows = model(input_ids=torch.tensor([TEXT]), labels=torch.tensor([TEXT])).logits[0].log_softmax(-1)
    found = [each.logprob for each in forerun.load(base, adapter=tmp_path).score(TEXT, TEXT)]
    np.testing.assert_allclose(found, rows[range(24), TEXT], atol=0.01)
    adapters.trained(base, tmp_path, loader, target_modules=["lm_head"])
    with pytest.raises(ForerunError, match="output layer of an encoder-decoder"):
        forerun.load(base, adapter=tmp_path)


@pytest.mark.parametrize("dora", [False, True])
def test_the_weights_are_those_of_pefts_own_merge_in_bf16(tmp_path, dora):
    base = tiny.save(tmp_path / "base", hidden_size=72, intermediate_size=1000)
    model = adapters.trained(base, tmp_path / "lora", use_dora=dora).merge_and_unload()
    theirs = model.state_dict()
    _, ours = merged_checkpoint(read_checkpoint(base), read_adapter("lora", tmp_path / "lora"))
    assert len(ours) == 14
    for name, weight in ours.items():
        found, expected = floats(weight), theirs[name].float().numpy()
        np.testing.assert_allclose(found, expected, 2**-7, 1e-6)  # a step of bf16
        assert weight.dtype == "BF16"
        assert dora or (found == expected).mean() > 0.999
    np.testing.assert_allclose(
        scores(tmp_path / "lora", engine="transformers"), reference(model.float()), atol=0.1
    )


def test_no_order_of_the_sums_changes_a_bit():
    rng = np.random.default_rng(0)
    weight, down, up = (rng.normal(size=shape).astype(np.float32) for shape in [(90, 70), (64, 70), (90, 64)])
    one, other = (
        Change(down=constant(down[order]), up=constant(up[:, order])).applied(constant(weight)).read()
        for order in (np.arange(64), rng.permutation(64))
    )
    assert one.tobytes() == other.tobytes()
    np.testing.assert_allclose(one, weight + up @ down, atol=1e-4)


@pytest.mark.parametrize("transposed", [False, True])
def test_nor_does_the_number_of_threads(transposed):
    rng, shape = np.random.default_rng(0), (700, 500)
    outputs, inputs = shape[::-1] if transposed else shape
    shapes = {"down": (8, inputs), "up": (outputs, 8), "magnitude": (outputs,), "weight": shape}
    parts = {name: constant(rng.standard_normal(each, np.float32)) for name, each in shapes.items()}
    weight = parts.pop("weight")
    one, other = (
        Change(**parts, transposed=transposed).applied(weight, threads).read() for threads in (1, 3)
    )
    assert one.tobytes() == other.tobytes()
    down, up, magnitude = map(floats, parts.values())
    summed = (floats(weight).T if transposed else floats(weight)) + up @ down
    expected = magnitude[:, None] * summed / np.linalg.norm(summed, axis=1, keepdims=True)
    np.testing.assert_allclose(one.T if transposed else one, expected, atol=1e-5)


def test_quantizing_and_a_self_draft_start_from_the_merged_weights(target, tmp_path):
    adapter, read = read_adapter("lora", adapters.by_hand(tmp_path / "lora")), read_checkpoint(target)
    [(name, weight)] = merged_checkpoint(read, adapter)[1].items()
    merged = tiny.save(tmp_path / "merged", edit=lambda tensors: tensors.update({name: floats(weight)}))
    for options in ({"quantize": "int4"}, {"draft": "quantized"}):
        one, other = (
            forerun.load(model, threads=1, **options, **more).generate(
                "Hi", max_tokens=30, draft_tokens=3, logprobs=True
            )
            for model, more in ((merged, {}), (target, {"adapter": tmp_path / "lora"}))
        )
        assert (tiny.exact(one), one.stats.accepted) == (tiny.exact(other), other.stats.accepted)


def test_a_draft_model_does_not_get_the_targets_adapter(target, tmp_path):
    draft = tiny.save(tmp_path / "small", hidden_size=20)
    assert forerun.load(target, adapter=adapters.by_hand(tmp_path / "lora"), draft=draft).generate(
        "a", max_tokens=2
    )


def test_the_fingerprint_covers_the_adapter_but_not_its_place(target, tmp_path):
    def fingerprint(adapter):
        return forerun.load(target, adapter=adapter, threads=1)._frontend.pair.target.fingerprint

    kinds = [{}, {}, {"seed": 1}, {"lora_alpha": 9}, {"use_rslora": True}]
    first, *others = [
        fingerprint(adapters.by_hand(tmp_path / str(i), **each)) for i, each in enumerate(kinds)
    ]
    assert first == others[0]
    assert len({*others, fingerprint(None)}) == 5


def test_an_adapter_may_be_pickled(target, tmp_path):
    expected, file = (
        scores(target, adapter=adapters.by_hand(tmp_path)),
        tmp_path / "adapter_model.safetensors",
    )
    torch.save({name: each.clone() for name, each in load_file(file).items()}, file.with_suffix(".bin"))
    file.unlink()
    assert scores(target, adapter=tmp_path) == expected != scores(target)


@pytest.mark.parametrize("engine", ["cpu", "transformers"])
def test_an_adapters_own_tokenizer_and_template_come_first(tmp_path, engine):
    base, chat = tiny.save(tmp_path / "base", hidden_size=72), [{"role": "user", "content": "a"}]
    (base / "chat_template.jinja").write_text("b{{ messages[0].content }}")
    adapters.trained(base, folder := tmp_path / "lora")
    tiny.save_tokenizer(folder, reverse=True)
    for config, text in (({"chat_template": "c{{ messages[0].content }}"}, "ca"), ({}, "ba")):
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
        model = forerun.load(folder, engine=engine)
        assert (
            model.tokenize(chat)
            == model.tokenize(text, raw=True)
            == [255 + ord("!") - ord(each) for each in text]
        )
    (folder / "tokenizer.json").write_text("{")
    with pytest.raises(ForerunError, match=str(folder)):
        forerun.load(folder, engine=engine)


@pytest.mark.parametrize("engine", ["cpu", "transformers"])
def test_an_adapters_special_tokens_come_before_the_bases_older_file_of_them(tmp_path, engine):
    base, folder = tiny.save(tmp_path / "base", hidden_size=72), adapters.by_hand(tmp_path / "lora", width=72)
    (base / "special_tokens_map.json").write_text('{"eos_token": "b"}')
    config = {"eos_token": "c", "chat_template": "{{ messages[0].content + eos_token }}"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    model = forerun.load(base, adapter=folder, engine=engine)
    assert model.tokenize([{"role": "user", "content": "a"}]) == model.tokenize("ac", raw=True)


def test_the_notes_that_unsloth_adds_to_the_config_change_nothing(target, tmp_path):
    noted = adapters.by_hand(tmp_path / "noted", unsloth_training_method="lora", unsloth_load_in_4bit=True)
    assert scores(target, adapter=noted) == scores(target, adapter=adapters.by_hand(tmp_path / "plain"))


def test_every_field_of_peft_has_been_judged():
    known = adapter_config._READ | adapter_config._INERT
    assert {field.name for field in dataclasses.fields(peft.LoraConfig)} - known == {
        "alora_invocation_tokens", "arrow_config", "kasa_config", "layer_replication", "megatron_config",
        "monteclora_config", "target_parameters", "use_bdlora", "use_qalora",
    }  # fmt: skip


@pytest.mark.parametrize(
    "fields",
    [
        {"peft_type": "IA3"}, {"task_type": "SEQ_CLS"}, {"alora_invocation_tokens": [5]}, {"novel": True},
        {"target_parameters": ["experts.down_proj"]}, {"layer_replication": [[0, 2]]}, {"use_dora": True},
        {"init_lora_weights": "pissa_niter_4"}, {"init_lora_weights": "loftq"}, {"lora_alpha": "16"},
        {"lora_alpha": float("nan")}, {"alpha_pattern": {"(a+)+b": 1}}, {"alpha_pattern": {"(": 1}}, {"r": 4},
    ],
    ids=str,
)  # fmt: skip
def test_a_field_that_cannot_be_followed_is_refused_by_name_before_the_base_is_sought(tmp_path, fields):
    with pytest.raises(ForerunError, match=rf"\b{next(iter(fields))}\b"):
        forerun.load(tmp_path / "no base", adapter=adapters.by_hand(tmp_path, **fields))


def test_no_value_of_any_field_escapes_as_another_error(tmp_path):
    refused = 0
    for field in adapter_config._READ:
        for value in (None, 0, -1, 0.5, 1e300, 10**400, True, "x", [], [[]], ["x"], {}, {"x": []}, {"x": 1}):
            try:
                read_adapter("lora", adapters.by_hand(tmp_path, **{field: value}))
            except ForerunError:
                refused += 1
    assert refused > 100


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({f"{AT}.lora_B.weight": None}, "lacks lora_A or lora_B"),
        ({f"{AT}.lora_A.weight": np.ones(0)}, "lora_A of the shape"),
        ({f"{AT}.lora_B.weight": np.ones((72, 8))}, "do not fit the shape"),
        ({f"{AT}.lora_B.weight": np.full((70, 8), np.nan)}, "NaN or infinite"),
        ({f"{AT}.lora_B.bias": np.ones(70)}, "no weight 'layers.1.mlp.down_proj.bias'"),
        ({f"{AT}.lora_E": np.ones(8)}, "no weight .*lora_E"),
        ({"base_model.model.score.weight": np.ones((2, 70))}, "no weight 'score.weight'"),
        ({"base_model.model.lm_head.weight": np.ones((300, 70))}, "resizes only one"),
        ({"prompt_embeddings": np.ones(3)}, "no use for the tensor 'prompt_embeddings'"),
    ],
)
def test_no_tensor_is_left_unused(target, tmp_path, changed, message):
    def edit(tensors):
        for name, values in changed.items():
            tensors.pop(name) if values is None else tensors.update({name: np.float32(values)})

    with pytest.raises(ForerunError, match=message):
        forerun.load(target, adapter=adapters.by_hand(tmp_path, edit=edit))


def test_an_unfinished_download_is_refused_but_an_untrained_adapter_is_not(target, tmp_path):
    file = adapters.by_hand(tmp_path) / "adapter_model.safetensors"
    file.write_bytes(file.read_bytes()[:-3000] + bytes(3000))
    with pytest.raises(ForerunError, match="are zeros"):
        forerun.load(target, adapter=tmp_path)
    adapters.by_hand(tmp_path, edit=lambda tensors: tensors[f"{AT}.lora_B.weight"].fill(0))
    assert scores(target, adapter=tmp_path) == scores(target)


def test_a_base_that_cannot_take_an_adapter_is_refused(target, tmp_path):
    adapter = adapters.by_hand(tmp_path / "lora", base_model_name_or_path="/gone/base")
    quantized = tiny.save(tmp_path / "4bit", quantization_config={"quant_method": "bitsandbytes"})
    for model, given, message in [
        (gguf_files.save(tmp_path / "base.gguf", target), adapter, "GGUF file; give the base's safetensors"),
        (quantized, adapter, "unquantized base"),
        (families.original("llama3"), adapter, "merge_and_unload"),
        (target, target, "no adapter_config.json"),
        (adapter, adapter, "is an adapter"),
        (adapter, None, "adapter for '/gone/base'.*no folder.*adapter="),
        (adapters.by_hand(tmp_path / "orphan"), None, "names no base"),
    ]:
        with pytest.raises(ForerunError, match=message), warnings.catch_warnings(action="ignore"):
            forerun.load(model, adapter=given)
