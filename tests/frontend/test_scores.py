"""Several continuations of one prompt, against each alone."""

import numpy as np
import pytest
from support import encoder_decoders, families

import forerun
from forerun import ForerunError
from forerun.frontend.frontend import MAX_CONTINUATIONS

PROMPT = [*range(3, 48)] * 2
RANDOM = np.random.default_rng(0)
LABELS = RANDOM.integers(3, 6, (10, 8)).tolist()
# More than one tree holds, with repeats, starts of others, and lengths around the most that a tree holds.
MANY = [RANDOM.integers(3, 7, length).tolist() for length in [1, 1, 2, 2, 3, *[6] * 30, 72, 73, 150]]


@pytest.fixture(scope="module")
def model(target):
    return forerun.load(target, threads=1)


def watched(model, monkeypatch):
    """Each pass's prefilled and encoded rows, and its rows with logits."""
    passes, engine = [], model._frontend.engine
    run = engine.run

    def counted(batch):
        passes.extend((len(rows.tokens) - rows.wanted + rows.encode, rows.wanted) for rows in batch)
        return run(batch)

    monkeypatch.setattr(engine, "run", counted)
    return passes


@pytest.mark.parametrize("name", ["llama3", "mistral", "qwen3.5", families.RECURRENT[-1], "flan", "bart"])
def test_each_gets_the_bits_that_it_has_alone_from_one_prefill(name, monkeypatch):
    saved = (encoder_decoders if name in encoder_decoders.FORMS else families).saved(name)
    model, alone = (forerun.load(saved, draft="lookup", threads=1) for _ in range(2))
    passes = watched(model, monkeypatch)
    assert model.score(PROMPT, MANY) == [alone.score(PROMPT, each) for each in MANY]
    first = watched(alone, monkeypatch)
    alone.score(PROMPT[::-1], [3])
    assert sum(rows for rows, _ in passes) <= sum(rows for rows, _ in first) + 2


@pytest.mark.parametrize("labels", [LABELS, [[token] for token in range(200)]])
def test_labels_take_one_pass_with_a_row_for_each_start_that_they_have(model, monkeypatch, labels):
    passes = watched(model, monkeypatch)
    model.score(PROMPT, labels)
    starts = {tuple(label[:length]) for label in labels for length in range(len(label))}
    assert [wanted for _, wanted in passes if wanted] == [len(starts)]


def test_a_list_of_continuations_gives_a_list_whatever_their_form(model):
    ids = model.tokenize("no", raw=True)
    yes, no = model.score("Hi", "yes"), model.score("Hi", ids)
    assert model.score("Hi", ("yes", ids, "yes")) == [yes, no, yes]
    assert model.score("Hi", ["yes"]) == model.score("Hi", np.array(["yes"])) == [yes]
    assert model.score("Hi", np.array([ids, ids])) == [no, no]


@pytest.mark.parametrize(
    ("continuations", "message"),
    [
        (["a", ""], r"continuation\[1]: .*empty"),
        (["a", "b", [259]], r"continuation\[2]: A token id"),
        ([5, "a"], r"continuation\[0]: .*must be a string or a list"),
        (["a", [1] * 400], r"continuation\[1]: .*401 tokens"),
        (["a"] * (MAX_CONTINUATIONS + 1), "over 65,536 continuations"),
    ],
)
def test_a_bad_continuation_is_named_before_any_runs(model, monkeypatch, continuations, message):
    monkeypatch.setattr(model._frontend, "submit", None)
    with pytest.raises(ForerunError, match=message):
        model.score([1], continuations)
