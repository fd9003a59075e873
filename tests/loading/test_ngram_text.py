import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

import forerun
from forerun.decoding.engine import Rows
from forerun.engines import ngram
from forerun.engines.ngram import NgramEngine
from forerun.text.tokenizer.tokenizer import LibraryTokenizer

SHAPES = {
    "one line": "so it goes ",
    "no spaces": "abcdefg",
    "short lines": "a\n",
    "white space": " \t\n",
    "emoji": "🙂🙃",
}


def rows(table):
    tokens = range(table.vocab_size)
    return [table.run([Rows(table.open(), [token], [-1], 1)])[0].row(0).tolist() for token in tokens]


@pytest.mark.parametrize("unit", SHAPES.values(), ids=SHAPES)
def test_the_tokenizer_gets_all_of_a_text_in_short_parts_whatever_its_shape(
    target, tmp_path, monkeypatch, unit
):
    text, parts = unit * (1_000_000 // len(unit)) + ".", []
    (tmp_path / "text").write_text(text, "utf-8")
    monkeypatch.setattr(LibraryTokenizer, "encode", lambda self, part, **_: parts.append(part) or [1, 2])
    forerun.load(target, draft=f"bigram:{tmp_path / 'text'}")
    assert "".join(parts) == text
    assert max(map(len, parts)) <= 2**14
    assert len(parts) < 100
    assert " " not in unit.strip() or all(part.startswith(" ") for part in parts[1:])


@pytest.mark.parametrize("bigrams", [False, True])
def test_a_table_is_the_same_however_its_text_is_cut(monkeypatch, bigrams):
    rng = np.random.default_rng(0)
    tokens = rng.zipf(1.3, 3000) % 50
    whole = NgramEngine([tokens], 50, bigrams=bigrams)
    for batch in (1, 7, 500):
        monkeypatch.setattr(ngram, "_BATCH_TOKENS", batch)
        parts = np.split(tokens, np.sort(rng.integers(0, len(tokens), 400)))
        assert rows(NgramEngine(parts, 50, bigrams=bigrams)) == rows(whole)


def test_counting_takes_no_more_memory_for_a_longer_text_with_the_same_bigrams(monkeypatch):
    monkeypatch.setattr(ngram, "_BATCH_TOKENS", 2**14)

    def peak(parts):
        tracemalloc.start()
        NgramEngine((np.arange(2**12) % 99 for _ in range(parts)), 99, bigrams=True)
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    assert peak(1000) < 2 * peak(10)


@pytest.mark.large
@pytest.mark.parametrize("unit", SHAPES.values(), ids=SHAPES)
def test_20_million_characters_load_under_a_cap_of_3_gb(target, tmp_path, unit):
    (tmp_path / "text").write_text(unit * (20_000_000 // len(unit)), "utf-8")
    script = (
        "import resource, sys; resource.setrlimit(resource.RLIMIT_AS, (3 * 10**9,) * 2); import forerun; "
        "print(len(forerun.load(sys.argv[1], draft=sys.argv[2]).generate('a', max_tokens=4).token_ids))"
    )
    command = [sys.executable, "-c", script, target, f"bigram:{tmp_path / 'text'}"]
    assert subprocess.check_output(command, text=True) == "4\n"
