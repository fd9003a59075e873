import json

import pytest

from forerun.errors import ForerunError

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"


@pytest.mark.parametrize("name", ["chat_template.jinja", "additional_chat_templates/tool_use.jinja"])
@pytest.mark.parametrize("content", [POINTER, bytes(64), b"{{ messages }}" + bytes(64), b""])
def test_a_template_file_that_was_never_filled_is_refused(make_folder, from_folder, name, content):
    path = make_folder(chat_template="{{ messages }}") / name
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content)
    with pytest.raises(ForerunError, match=f"{name} is malformed"):
        from_folder(path.parents[name.count("/")])


@pytest.mark.parametrize(
    ("token", "ends", "template", "refused"),
    [
        ("<|im_end|>", 2, None, True),
        ("<|eot_id|>", [1, 2], None, True),
        ("<end_of_turn>", None, None, True),
        ("[INST]", 1, None, True),
        ("</s>", 2, "{{ bos_token }}{{ messages }}", True),
        ("</s>", 2, "{{ messages }}", False),
        ("<|im_end|>", 1, None, False),
        ("</s>", 2, None, False),
    ],
)
def test_only_a_model_that_needs_its_tokenizer_config_is_refused_without_it(
    make_folder, from_folder, token, ends, template, refused
):
    folder = make_folder()
    (folder / "tokenizer_config.json").unlink()
    (folder / "tokenizer.json").write_text((folder / "tokenizer.json").read_text().replace("</s>", token))
    (folder / "config.json").write_text(json.dumps({"model_type": "mistral"}))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
    if template:
        (folder / "chat_template.jinja").write_text(template)
    if refused:
        with pytest.raises(ForerunError, match=r"lacks tokenizer_config\.json"):
            from_folder(folder)
    else:
        assert from_folder(folder).encode(token, add_special_tokens=False) == [2]


@pytest.mark.parametrize(
    "name",
    ["LlamaTokenizer", "GPT2Tokenizer", "Qwen2Tokenizer", "GemmaTokenizer", "T5Tokenizer", "BertTokenizer"],
)
def test_a_folder_without_a_vocabulary_is_refused(make_folder, from_folder, name):
    folder = make_folder(tokenizer_class=name)
    (folder / "tokenizer.json").unlink()
    with pytest.raises(ForerunError, match=r"tokenizer\.json"):
        from_folder(folder)
