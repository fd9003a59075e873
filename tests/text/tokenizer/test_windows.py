import random
import threading
from functools import partial

import pytest

from forerun.errors import ContextError, ForerunError
from forerun.text.chat import control_tokens
from forerun.text.chat.prompt import encode_continuation, read_prompt
from forerun.text.tokenizer import windows
from forerun.text.tokenizer.tokenizer import FileTokenizer

TEMPLATE = "{% for m in messages %}<s>{{ m.content }}</s>{% endfor %}"
UNITS = [*"abc AZ19٣\n\t.,/!'=語。é😀", "\u0301", "abc", " a", "'s", "</s>", "<s>", "\r\n", " the", "ing"]


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setattr(windows, "_WINDOW", 700)
    monkeypatch.setattr(windows, "_OVERLAP", 150)


@pytest.fixture
def encoded(monkeypatch):
    """The length of each text that reaches the tokenizers library."""
    lengths, real = [], FileTokenizer._encode

    def encode(self, text, **options):
        lengths.append(len(text))
        return real(self, text, **options)

    monkeypatch.setattr(FileTokenizer, "_encode", encode)
    return lengths


def assert_windows_change_no_id(tokenizer, monkeypatch, count):
    rng = random.Random(0)
    for case in range(count):
        runs = (rng.choice(UNITS) * rng.choice([1] * 30 + [2, 3, 7, 40, 333, 1001]) for _ in range(150))
        encode = partial(tokenizer.encode, "".join(runs), add_special_tokens=case % 2 == 0)
        with monkeypatch.context() as whole:
            whole.setattr(windows, "_WINDOW", 1 << 30)
            expected = encode()
        assert encode() == expected


def test_windows_change_no_id(every_tokenizer, small, monkeypatch):
    assert_windows_change_no_id(every_tokenizer(), monkeypatch, 12)


@pytest.mark.real
@pytest.mark.parametrize("name", ["openai-community/gpt2", "google-t5/t5-small", "HuggingFaceTB/SmolLM3-3B"])
def test_windows_change_no_id_of_a_real_tokenizer(download, name, small, monkeypatch):
    assert_windows_change_no_id(FileTokenizer(download(name)), monkeypatch, 30)


@pytest.mark.parametrize("unit", ["abc d ", "ab,", "語語。", "1.5,", "! "])
def test_a_long_text_reaches_the_library_in_short_windows(either, encoded, small, unit):
    either.encode(text := unit * 5000, add_special_tokens=True)
    assert max(encoded) < 1100
    assert sum(encoded) < 3 * len(text)


@pytest.mark.parametrize("letter", "a語 7😀")
def test_a_word_has_a_limit(byte_level, encoded, letter):
    with pytest.raises(ContextError, match="4,194,304 bytes without the end of a word"):
        byte_level.encode(letter * 4_300_000, add_special_tokens=False)
    assert not encoded


def test_a_surrogate_is_found_in_any_window(byte_level, small):
    with pytest.raises(ForerunError, match="surrogate"):
        byte_level.encode("a b " * 1000 + "\ud800", add_special_tokens=False)


@pytest.mark.parametrize("unit", ["abc d ", "d", "語", "語。", "d</s>"])
@pytest.mark.parametrize("route", ["raw", "chat", "continuation"])
def test_a_text_is_refused_early_only_if_it_cannot_fit(make_folder, encoded, small, unit, route):
    tokenizer = FileTokenizer(make_folder(chat_template=TEMPLATE))

    def read(text, **options):
        if route == "continuation":
            return encode_continuation(tokenizer, [70], text, is_chat=True, template_variables={}, **options)
        return read_prompt(tokenizer, text, raw=route == "raw", template_variables={}, **options).ids

    ids = read(unit * 2000)
    assert read(unit * 2000, limit=len(ids)) == ids
    encoded.clear()
    with pytest.raises(ContextError, match="over 500 tokens"):
        read(unit * 30_000, limit=500)
    assert sum(encoded) < 8000


def test_control_tokens_are_found_across_slices(chat, monkeypatch):
    read = partial(read_prompt, chat, "é</s>ab<s>" * 20, raw=False, template_variables={})
    whole = read()
    monkeypatch.setattr(control_tokens, "_SLICE", 3)
    assert read() == whole


def test_other_threads_run_while_a_text_is_tokenized(byte_level, switch_only_when_released):
    ran, gate = threading.Event(), threading.Event()
    other = threading.Thread(target=lambda: gate.wait() and ran.set())
    other.start()
    gate.set()
    assert any(byte_level.encode("a b" * 5000, add_special_tokens=False) and ran.is_set() for _ in range(200))
    other.join()
