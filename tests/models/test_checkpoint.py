import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from forerun.errors import ForerunError
from forerun.models.checkpoint import GENERATION_FIELDS, read_checkpoint, read_config

CONFIG_FILES = ["config.json", "generation_config.json"]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    save_file({"w": np.arange(3, dtype=np.float32)}, tmp_path / "model.safetensors")
    return tmp_path


def refusal(folder):
    with pytest.raises(ForerunError) as caught:
        read_checkpoint(folder)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_a_checkpoint_holds_both_configs_and_the_tensors(folder):
    (folder / "generation_config.json").write_text('{"temperature": 0.5}')
    checkpoint = read_checkpoint(folder)
    assert checkpoint.folder == folder
    assert checkpoint.config == {"model_type": "llama"}
    assert checkpoint.generation_config == {"temperature": 0.5}
    assert checkpoint.tensors["w"].read().tolist() == [0, 1, 2]


def test_the_generation_config_and_end_tokens_are_optional(folder):
    checkpoint = read_checkpoint(folder)
    assert checkpoint.generation_config == {}
    assert checkpoint.end_token_ids == frozenset()


def test_the_config_reads_without_the_weights(folder):
    (folder / "model.safetensors").unlink()
    assert read_config(folder) == {"model_type": "llama"}


@pytest.mark.parametrize(
    ("declared", "expected"),
    [((2, 2), {2}), ((0, None), {0}), ((None, [7]), {7}), ((1, [5, 9]), {5, 9}), (([], None), set())],
)
def test_the_end_tokens_are_the_generation_configs_or_else_the_configs(folder, declared, expected):
    for file, ids in zip(CONFIG_FILES, declared, strict=True):
        (folder / file).write_text(json.dumps({"eos_token_id": ids}))
    assert read_checkpoint(folder).end_token_ids == expected


@pytest.mark.parametrize("own_file", [None, {"top_p": 0.5}])
@pytest.mark.parametrize(
    "fields",
    [
        {"do_sample": True, "temperature": 0.7, "repetition_penalty": 1.2},
        {"eos_token_id": 3, "top_k": None, "text_config": {"eos_token_id": 4, "do_sample": True, "top_k": 9}},
    ],
)
def test_the_configs_own_generation_fields_count_as_in_transformers(folder, fields, own_file):
    from transformers import GenerationConfig

    (folder / "config.json").write_text(json.dumps(fields | {"hidden_size": 8}))
    expected = GenerationConfig.from_model_config(dict(fields)).to_dict()
    if own_file:
        (folder / "generation_config.json").write_text(json.dumps(own_file))
        expected = own_file | {"eos_token_id": fields.get("eos_token_id")}
    found = read_checkpoint(folder).generation_config
    assert found == {name: expected[name] for name in GENERATION_FIELDS if expected.get(name) is not None}


@pytest.mark.parametrize("file", CONFIG_FILES)
@pytest.mark.parametrize("ids", ["</s>", -1, 2.0, True, [1, None], [[1]], {}])
def test_a_bad_end_token_is_refused_with_its_file(folder, file, ids):
    (folder / file).write_text(json.dumps({"eos_token_id": ids}))
    assert f"eos_token_id in {folder / file} is {json.dumps(ids)}" in refusal(folder)


def test_a_bom_and_crlf_change_nothing(folder):
    for file in CONFIG_FILES:
        (folder / file).write_bytes('\ufeff{\r\n"name": "é"\r\n}\r\n'.encode())
    checkpoint = read_checkpoint(folder)
    assert checkpoint.config == checkpoint.generation_config == {"name": "é"}


def test_an_empty_folder_is_refused(tmp_path):
    assert f"{tmp_path} is empty" in refusal(tmp_path)


def test_a_missing_config_is_named(folder):
    (folder / "config.json").unlink()
    assert f"{folder} has no config.json" in refusal(folder)


@pytest.mark.parametrize("file", CONFIG_FILES)
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is malformed"),
        (b'{"a": 1,', "is malformed"),
        (b'{"a": "\xff"}', "is malformed"),
        pytest.param(b"[" * 10**5, "is malformed", id="deep"),
        (b"[1]", "is malformed: it must hold a JSON object"),
        (b"null", "is malformed: it must hold a JSON object"),
    ],
)
def test_a_malformed_config_is_named(folder, file, content, cause):
    (folder / file).write_bytes(content)
    assert f"{folder / file} {cause}" in refusal(folder)
