import numpy as np
import pytest
from support.tiny import exact

import forerun
from forerun.decoding.engine import Rows
from forerun.engines.ngram import NgramEngine

TOKENS = np.array([1, 2, 1, 2, 1, 3, 1, 2, 4, 0])


def after(table, token):
    return table.run([Rows(table.open(), [token], [-1], 1)])[0]


def test_the_tables_hold_the_texts_counts():
    unigram = np.array([1, 4, 3, 1, 1, 0]) / 10
    np.testing.assert_allclose(
        np.exp(after(NgramEngine([TOKENS], 6, bigrams=False), 1).row(0)), unigram, 1e-6
    )
    table = NgramEngine([TOKENS], 6, bigrams=True)
    # Two kinds of token follow 1, in four places.
    np.testing.assert_allclose(np.exp(after(table, 1).row(0)), (2 * unigram + [0, 0, 3, 1, 0, 0]) / 6, 1e-6)
    np.testing.assert_allclose(np.exp(after(table, 5).row(0)), unigram, 1e-6)


def test_the_top_is_that_of_the_whole_row():
    table = NgramEngine([np.random.default_rng(0).zipf(1.3, 3000) % 200], 200, bigrams=True)
    for token in range(200):
        logits = after(table, token)
        top, row = logits.top(0, 8), logits.row(0)
        assert top.logits.tolist() == row[top.ids].tolist() == sorted(row, reverse=True)[:8]


@pytest.fixture
def corpus(tmp_path, target):
    """The model's own replies to other prompts. The bias keeps them to letters, which survive as text."""
    model, settings = forerun.load(target), {"logit_bias": dict.fromkeys(range(64, 76), 20), "max_tokens": 99}
    replies = model.generate_many([f"prompt {i}" for i in range(12)], **settings)
    (tmp_path / "text.txt").write_text("\n".join(reply.text for reply in replies))
    return tmp_path / "text.txt", settings


@pytest.mark.parametrize("kind", ["unigram", "bigram"])
def test_a_table_drafts_and_changes_no_token(target, corpus, kind):
    path, settings = corpus
    model = forerun.load(target, draft=f"{kind}:{path}")
    for more in ({}, {"temperature": 1, "seed": 1}):
        plain, fixed, planned = (
            model.generate("other", draft_tokens=n, **settings, **more) for n in (0, 2, None)
        )
        assert exact(fixed) == exact(planned) == exact(plain)
        assert fixed.stats.accepted > 10
    assert model.generate("other", rule="rejection", **settings, **more).stats.accepted > 10


def test_a_text_gives_the_same_table_however_it_was_saved(target, corpus):
    def rows():
        table = forerun.load(target, draft=f"bigram:{path}")._frontend.pair.draft.engine
        return [after(table, token).row(0).tolist() for token in range(259)]

    path = corpus[0]
    clean = rows()
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    assert rows() == clean


@pytest.mark.parametrize(
    ("content", "cause"), [(None, "No such file"), (b"", "too little text"), ("é".encode("utf-16"), "UTF-8")]
)
def test_a_bad_text_is_refused(tmp_path, target, content, cause):
    if content is not None:
        (tmp_path / "text.txt").write_bytes(content)
    with pytest.raises(forerun.ForerunError, match=cause):
        forerun.load(target, draft=f"bigram:{tmp_path / 'text.txt'}")
