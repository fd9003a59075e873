"""Tiny tokenizers of both kinds, written as a checkpoint holds them, and real ones."""

import json
import sys
from functools import cache
from itertools import product
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from tokenizers import AddedToken, Tokenizer

from forerun.text.tokenizer.gguf import gguf_tokenizer
from forerun.text.tokenizer.tokenizer import FileTokenizer

SPECIAL = ["<unk>", "<s>", "</s>"]
TEMPLATE = "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}>"


def describe(pieces, merges, *, byte_fallback, **steps):
    spellings = dict.fromkeys([*SPECIAL, *pieces, *map("".join, merges)])
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    start, text = {"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}
    return {
        "version": "1.0",
        "added_tokens": [{"id": index, "content": token, **flags} for index, token in enumerate(SPECIAL)],
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [start, text],
            "pair": [start, text, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
        },
        "model": {
            "type": "BPE",
            "vocab": {spelling: index for index, spelling in enumerate(spellings)},
            "merges": merges,
            "byte_fallback": byte_fallback,
        },
        **steps,
    }


def byte_level_description():
    step = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    letters = map(chr, [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x144)])
    # "ð" is the first byte of an emoji and "è" that of 語, so two tokens end inside a character.
    merges = [("a", "b"), ("ab", "c"), ("Ġ", "a"), ("Ġ", "ð"), ("b", "è"), ("Ġ", "Ġ")]
    digits = {"type": "Digits", "individual_digits": True}
    split = {"type": "Sequence", "pretokenizers": [digits, step]}
    return describe(letters, merges, byte_fallback=False, pre_tokenizer=split, decoder=step)


def byte_fallback_description():
    def replace(old, new):
        return {"type": "Replace", "pattern": {"String": old}, "content": new}

    strip = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
    return describe(
        [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁abcdé"],
        [("a", "b"), ("ab", "c"), ("▁", "a")],
        byte_fallback=True,
        normalizer={
            "type": "Sequence",
            "normalizers": [{"type": "Prepend", "prepend": "▁"}, replace(" ", "▁")],
        },
        decoder={
            "type": "Sequence",
            "decoders": [replace("▁", " "), {"type": "ByteFallback"}, {"type": "Fuse"}, strip],
        },
    )


@pytest.fixture(scope="session")
def make_folder(tmp_path_factory):
    """Writes a tokenizer's files. Keywords go into tokenizer_config.json."""

    def make(kind="byte_level", **config):
        folder = tmp_path_factory.mktemp("tokenizer")
        description = {"byte_level": byte_level_description, "byte_fallback": byte_fallback_description}[kind]
        defaults = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
        (folder / "tokenizer.json").write_text(json.dumps(description()))
        (folder / "tokenizer_config.json").write_text(json.dumps(defaults | config))
        return folder

    return make


@pytest.fixture(scope="session")
def byte_level(make_folder):
    return FileTokenizer(make_folder("byte_level"))


@pytest.fixture(scope="session")
def byte_fallback(make_folder):
    return FileTokenizer(make_folder("byte_fallback"))


@pytest.fixture(scope="session", params=["byte_level", "byte_fallback"])
def either(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def chat(make_folder):
    return FileTokenizer(make_folder(chat_template=TEMPLATE))


@pytest.fixture(scope="session")
def reference():
    """Loads a folder with transformers."""
    return pytest.importorskip("transformers").AutoTokenizer.from_pretrained


@pytest.fixture(scope="session")
def through_transformers():
    read = pytest.importorskip("forerun.engines.transformers.tokenizer").read_tokenizer
    return lambda folder: read(folder, trust_remote_code=False)


@pytest.fixture(scope="session", params=["cpu", "transformers"])
def from_folder(request):
    """Reads a folder's tokenizer as each engine does."""
    return FileTokenizer if request.param == "cpu" else request.getfixturevalue("through_transformers")


def as_gguf(folder, kind, template):
    source = FileTokenizer(folder)
    tokens = sorted(source.vocabulary(), key=source.vocabulary().get)
    merges = json.loads((folder / "tokenizer.json").read_bytes())["model"]["merges"]
    types = dict.fromkeys(source.added_tokens.values(), 4) | dict.fromkeys(source.special_token_ids, 3)
    fields = {
        "model": "gpt2" if kind == "byte_level" else "llama",
        "pre": "smollm",
        "tokens": tokens,
        "token_type": [types.get(token, 1) for token in range(len(tokens))],
        "scores": [-float(token) for token in range(len(tokens))],
        "merges": [*map(" ".join, merges)],
        "bos_token_id": 1,
        "eos_token_id": 2,
        "add_bos_token": True,
    }
    metadata = {f"tokenizer.ggml.{key}": value for key, value in fields.items()}
    return gguf_tokenizer(metadata | {"tokenizer.chat_template": template}, folder)


@pytest.fixture(
    scope="session",
    params=product(["cpu", "gguf", "transformers"], ["byte_level", "byte_fallback"]),
    ids="-".join,
)
def every_tokenizer(request, make_folder):
    """Makes one with a template, and with more `special` and `unflagged` tokens."""
    reader, kind = request.param
    read = request.getfixturevalue("through_transformers") if reader == "transformers" else FileTokenizer

    @cache
    def make(template="", special=(), unflagged=()):
        folder = make_folder(kind, chat_template=template or None)
        backend = Tokenizer.from_file(str(folder / "tokenizer.json"))
        backend.add_tokens(
            [AddedToken(t, special=t in special, normalized=False) for t in special + unflagged]
        )
        backend.save(str(folder / "tokenizer.json"))
        return as_gguf(folder, kind, template) if reader == "gguf" else read(folder)

    return make


@pytest.fixture(scope="session")
def download():
    patterns = ["config.json", "tokenizer*.json", "special_tokens_map.json", "chat_template.jinja"]
    return lambda name: Path(snapshot_download(name, allow_patterns=patterns))


@pytest.fixture
def switch_only_when_released():
    """Another thread then gets the GIL only from a call that releases it."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    yield
    sys.setswitchinterval(interval)
