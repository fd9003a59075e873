"""What is past a limit is refused before any work is done on it."""

import os

import pytest
from support import tiny

import forerun
from forerun import ForerunError
from forerun.files import read_object, read_text
from forerun.text.grammar import matcher as grammar
from forerun.text.tokenizer.tokenizer import LibraryTokenizer

MOST = 32 * tiny.CONFIG["max_position_embeddings"]
LONG, ENDLESS = "a" * (MOST + 1), []
ENDLESS.append(ENDLESS)


@pytest.fixture(scope="module")
def model(target):
    return forerun.load(target, threads=1)


@pytest.fixture
def encoded(monkeypatch):
    texts, encode = [], LibraryTokenizer.encode

    def recorded(self, text, **options):
        texts.append(text)
        return encode(self, text, **options)

    monkeypatch.setattr(LibraryTokenizer, "encode", recorded)
    return texts


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("prompt", lambda model: model.generate(LONG)),
        ("prompt", lambda model: model.generate(range(10**12))),
        ("prompt", lambda model: model.generate([{"role": "user", "content": "a"}] * MOST)),
        ("prompt", lambda model: model.generate([{"role": "assistant", "tool_calls": ENDLESS}])),
        ("prompt", lambda model: model.generate("a", chat_template_kwargs={"opening": LONG})),
        ("prompt", lambda model: model.score(LONG, "a")),
        ("prediction", lambda model: model.generate("a", prediction=LONG)),
        ("continuation", lambda model: model.score("a", LONG)),
    ],
)
def test_text_that_could_never_fit_does_not_reach_the_tokenizer(model, encoded, name, call):
    with pytest.raises(ForerunError, match=f"The {name} is far too long .* 12,800 characters"):
        call(model)
    assert sum(map(len, encoded)) < 100


def test_a_text_past_the_context_can_still_be_counted_and_one_at_the_limit_predicted(model):
    assert len(model.tokenize(LONG, raw=True)) == len(LONG)
    assert model.generate("a", prediction=LONG[1:], max_tokens=2).stats.new_tokens == 2


def test_counting_tokens_has_a_limit_of_its_own(model):
    with pytest.raises(ForerunError, match="over 16,777,216 characters"):
        model.tokenize([{"role": "user", "content": "a" * 2**23}] * 2)


@pytest.mark.parametrize("stop", [["a"] * 257, "a" * 1025], ids=["many", "long"])
def test_stop_strings_are_bounded(model, stop):
    model.generate("a", stop=stop[1:], max_tokens=1)
    with pytest.raises(ForerunError, match="up to 256 strings of up to 1024"):
        model.generate("a", stop=stop)


def test_a_large_image_is_refused_as_an_image(model):
    with pytest.raises(ForerunError, match="not text"):
        model.generate([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": LONG}}]}])


def test_choices_share_one_tokenizing_and_calls_one_compiled_schema(model, encoded, monkeypatch):
    compiled, matcher = [], grammar.LLMatcher
    monkeypatch.setattr(grammar, "LLMatcher", lambda *a, **k: compiled.append(a) or matcher(*a, **k))
    assert len(model._frontend.prepare("once", {"schema": {"const": 1}}, 8)) == 8
    replies = [model.generate("a", schema={"const": value}).text.strip() for value in (1, 1, 2)]
    over_the_vocabulary = [each for each in compiled if each[0] is not grammar._bytes()]
    assert (sum("once" in text for text in encoded), len(over_the_vocabulary)) == (1, 2)
    assert replies == ["1", "1", "2"]


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_text_file_reads_the_same_however_it_was_saved(tmp_path, line_end, encoding):
    (tmp_path / "text").write_text("é\nb\n", encoding, newline=line_end)
    assert read_text(tmp_path / "text", "It", most=4) == "é\nb\n"
    with pytest.raises(ForerunError, match="It has more than 3 characters"):
        read_text(tmp_path / "text", "It", most=3)


@pytest.mark.parametrize(("text", "encoding"), [("é", "cp1252"), ("a", "utf-16"), ("a", "utf-16-le")])
def test_another_encoding_is_refused(tmp_path, text, encoding):
    (tmp_path / "text").write_text(text, encoding)
    with pytest.raises(ForerunError, match="It is not UTF-8 text"):
        read_text(tmp_path / "text", "It")


def test_a_checkpoints_json_past_the_limit_is_not_read(tmp_path):
    (path := tmp_path / "config.json").touch()
    os.truncate(path, 2**28 + 1)
    with pytest.raises(ForerunError, match="larger than 256 MiB"):
        read_object(path)
