import json

import pytest
from tokenizers import Tokenizer

from forerun.errors import ForerunError
from forerun.text.tokenizer.tokenizer import FileTokenizer

TEXTS = ["", "abc a", " a", "a  1 22", "a\n\n1. b", "a   1", "語é 😀", "<s>a</s> b</s>", "a <tool> b<extra>c"]


def spell(tokenizer, text, *, add_special_tokens=False):
    return [
        tokenizer.spelling(token) for token in tokenizer.encode(text, add_special_tokens=add_special_tokens)
    ]


def edited(folder, **changes):
    path = folder / "tokenizer.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))
    return folder


def test_special_tokens_are_added_only_when_asked(byte_level):
    assert spell(byte_level, "abc a") == ["abc", "Ġa"]
    assert spell(byte_level, "abc a", add_special_tokens=True) == ["<s>", "abc", "Ġa"]


def test_decoding_keeps_or_skips_special_tokens(byte_level):
    ids = byte_level.encode("<s>語 a</s>", add_special_tokens=False)
    assert byte_level.decode(ids, skip_special_tokens=False) == "<s>語 a</s>"
    assert byte_level.decode(ids, skip_special_tokens=True) == "語 a"


def test_ids_beyond_the_vocabulary_decode_to_nothing(either):
    vocabulary = either.vocabulary()
    assert either.decode([len(vocabulary), vocabulary["ab"], 10**6], skip_special_tokens=False) == "ab"


def test_a_lone_surrogate_is_refused(byte_level):
    with pytest.raises(ForerunError, match=r"U\+DC80"):
        byte_level.encode("a\udc80", add_special_tokens=False)


def test_saved_truncation_and_padding_are_off(make_folder):
    path = make_folder() / "tokenizer.json"
    saved = {
        "truncation": {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0},
        "padding": {
            "strategy": {"Fixed": 9},
            "direction": "Right",
            "pad_id": 0,
            "pad_type_id": 0,
            "pad_token": "<unk>",
        },
    }
    path.write_text(json.dumps(json.loads(path.read_bytes()) | saved))
    assert spell(FileTokenizer(path.parent), "wxyz") == list("wxyz")


@pytest.mark.parametrize(("eos", "ids"), [("</s>", {2}), ({"content": "<s>"}, {1}), (None, set())])
def test_the_end_token_comes_from_the_config(make_folder, eos, ids):
    assert FileTokenizer(make_folder(eos_token=eos)).end_token_ids == ids


def test_a_turns_end_that_only_the_template_names_is_an_end_token(make_folder):
    tokens = ["<end_of_turn>", "<|im_end|>"]
    folder = make_folder(additional_special_tokens=tokens, chat_template="a<end_of_turn>b<|eot_id|>")
    tokenizer = FileTokenizer(folder)
    assert set(map(tokenizer.spelling, tokenizer.end_token_ids)) == {"</s>", "<end_of_turn>"}


def test_the_end_token_may_come_from_the_special_tokens_map(make_folder):
    folder = make_folder()
    (folder / "tokenizer_config.json").unlink()
    assert FileTokenizer(folder).end_token_ids == set()
    (folder / "special_tokens_map.json").write_text('{"eos_token": {"content": "</s>"}}')
    assert FileTokenizer(folder).end_token_ids == {2}


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("byte_level", {}),
        ("byte_level", {"additional_special_tokens": ["<extra>"], "pad_token": "<tool>"}),
        ("byte_level", {"added_tokens_decoder": {"265": {"content": "<tool>", "rstrip": True}}}),
        ("byte_level", {"tokenizer_class": "GPT2Tokenizer", "unk_token": "<unk>"}),
        ("byte_fallback", {}),
        (
            "byte_fallback",
            {"tokenizer_class": "LlamaTokenizer", "add_bos_token": False, "add_eos_token": True},
        ),
        ("byte_fallback", {"tokenizer_class": "LlamaTokenizer"}),
        ("byte_fallback", {"tokenizer_class": "LlamaTokenizer", "legacy": True}),
        ("byte_fallback", {"tokenizer_class": "LlamaTokenizerFast", "add_prefix_space": False}),
    ],
)
def test_both_engines_follow_the_file_whatever_class_it_names(
    make_folder, through_transformers, kind, config
):
    folder = make_folder(kind, **config)
    ours, theirs = FileTokenizer(folder), through_transformers(folder)
    file = Tokenizer.from_file(str(folder / "tokenizer.json"))
    assert ours.vocabulary() == theirs.vocabulary()
    for text in TEXTS:
        ids = ours.encode(text, add_special_tokens=True)
        assert ids == theirs.encode(text, add_special_tokens=True)
        assert "<tool>" in text or ids == file.encode(text).ids
        for skip in (True, False):
            assert ours.decode(ids, skip_special_tokens=skip) == theirs.decode(ids, skip_special_tokens=skip)


def test_a_start_token_that_only_the_config_asks_for_is_added(make_folder, from_folder):
    for wanted in (True, False):
        folder = edited(make_folder(add_bos_token=wanted), post_processor=None)
        assert spell(from_folder(folder), "a", add_special_tokens=True) == ["<s>"] * wanted + ["a"]


def test_a_special_token_is_found_right_after_a_word(make_folder, from_folder):
    folder = make_folder("byte_fallback")
    tokens = json.loads((folder / "tokenizer.json").read_bytes())["added_tokens"]
    edited(folder, added_tokens=[token | {"normalized": True} for token in tokens])
    assert spell(from_folder(folder), "a</s>") == ["▁a", "</s>"]


@pytest.mark.parametrize(
    ("model_type", "words"),
    [("mistral3", "'The ' 1 2"), ("mistral", "'The ' 1 2"), ("llama", "'T he ' 12")],
)
def test_mistrals_wrong_pattern_is_replaced_by_tekkens(make_folder, from_folder, model_type, words):
    folder = make_folder()
    model = json.loads((folder / "tokenizer.json").read_bytes())["model"]
    for pair in (["h", "e"], ["T", "he"], ["'", "The"], ["'", "T"], ["1", "2"]):
        model["vocab"]["".join(pair)] = len(model["vocab"])
        model["merges"].append(pair)
    pattern = r"(?i:'s|'t)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|\S|\s+"
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    letters = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}
    edited(folder, model=model, pre_tokenizer={"type": "Sequence", "pretokenizers": [split, letters]})
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    assert spell(from_folder(folder), "'The'12") == words.split()


@pytest.mark.parametrize(("model_type", "count"), [("qwen3", 3), ("qwen3_5", 2)])
def test_only_qwen3_5_keeps_a_combining_mark_in_its_word(make_folder, reference, tmp_path, model_type, count):
    folder = make_folder(tokenizer_class="Qwen2Tokenizer")
    description = json.loads((folder / "tokenizer.json").read_bytes())
    description["model"]["vocab"]["xÌ"] = len(description["model"]["vocab"])  # Ì is the accent's first byte
    description["model"]["merges"].append(["x", "Ì"])
    (folder / "tokenizer.json").write_text(json.dumps(description))
    reference(folder).save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    ours, theirs = FileTokenizer(tmp_path), reference(tmp_path)
    assert len(spell(ours, "x\u0301")) == count
    for text in [*TEXTS, "x\u0301 !\u0301x"]:
        assert ours.encode(text, add_special_tokens=True) == theirs.encode(text)


def test_files_with_a_bom_and_crlf_read_the_same(make_folder, byte_level):
    folder = make_folder()
    for path in folder.iterdir():
        path.write_text(json.dumps(json.loads(path.read_bytes()), indent=1), "utf-8-sig", newline="\r\n")
    tokenizer = FileTokenizer(folder)
    assert tokenizer.vocabulary() == byte_level.vocabulary()
    assert tokenizer.end_token_ids == {2}


def test_a_missing_tokenizer_is_named(tmp_path):
    with pytest.raises(ForerunError, match=r"tokenizer\.json: No such file.*download"):
        FileTokenizer(tmp_path)


def test_an_unreadable_file_is_named(make_folder):
    folder = make_folder()
    (folder / "special_tokens_map.json").mkdir()
    with pytest.raises(ForerunError, match=r"Cannot read .*special_tokens_map\.json"):
        FileTokenizer(folder)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("tokenizer.json", b""),
        ("tokenizer.json", b'{"model": {"ty'),
        ("tokenizer.json", b"{}"),
        ("tokenizer.json", b"\x80\x81"),
        ("tokenizer_config.json", b"[]"),
        ("tokenizer_config.json", b'{"eos_token": 2}'),
        ("tokenizer_config.json", b'{"eos_token": "\\ud800"}'),
        ("tokenizer_config.json", b'{"chat_template": [{"name": "default"}]}'),
        ("tokenizer_config.json", b'{"added_tokens_decoder": {"one": {"content": "a"}}}'),
        ("special_tokens_map.json", b'{"additional_special_tokens": "<s>"}'),
        ("chat_template.jinja", b"\x80"),
        ("chat_template.json", b'{"chat_template": 1}'),
    ],
)
def test_a_malformed_file_is_named_in_one_line(make_folder, name, content):
    folder = make_folder()
    (folder / name).write_bytes(content)
    with pytest.raises(ForerunError, match=rf"\A.*{name} is malformed: .*download the model again\.\Z"):
        FileTokenizer(folder)
