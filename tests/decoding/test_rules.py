import itertools
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.stats import chisquare
from support.table import TableLogits, TableModel, decode

from forerun.decoding import rules
from forerun.decoding.request import DraftSettings
from forerun.decoding.sampling import Sampler, Sampling
from forerun.decoding.tree import DraftTree

PROMPT = [0, 1, 2, 0, 2, 1, 0]
LENGTH = 4
TARGET, SMALL = TableModel(3, scale=0.7), TableModel(3, scale=0.7, blur=0.9)
WARM = {"temperature": 1.0}
SHAPED = {"temperature": 1.3, "top_k": 2, "frequency_penalty": 0.4, "logit_bias": {1: 0.3}}


def sampled(small=SMALL):
    return {"draft": DraftSettings(2, sampled=True), "small": small}


def imitating(small=SMALL):
    return {"draft": DraftSettings(2), "small": small}


def looked_up():
    return {"draft": DraftSettings(2)}


def own_q():
    """Far from p, with holes, and token ids after some tokens."""
    answers = [{0: 0.1, 2: 0.9}, np.array([0.6, 0.3, 0.1]), [1, 0]]
    return {
        "draft": DraftSettings(2, sampled=True),
        "function": lambda ids: answers[(ids[-1] + len(ids)) % 3],
    }


def probability(sequence, temperature, top_k=3, frequency_penalty=0, logit_bias=None):
    total = 1.0
    for i, token in enumerate(sequence):
        scores = TARGET.logits((*PROMPT, *sequence[:i])).astype(float)
        scores += [(logit_bias or {}).get(t, 0) - frequency_penalty * sequence[:i].count(t) for t in range(3)]
        weights = np.exp(scores / temperature) * (scores >= sorted(scores)[-top_k])
        total *= weights[token] / weights.sum()
    return total


def fit(rule, drafter, settings, draws):
    """The chi-square p-value of whole sequences' counts, and the share of draft tokens accepted."""
    runs = [decode(TARGET, PROMPT, LENGTH, seed=i, **drafter(), rule=rule, **settings) for i in range(draws)]
    counts = Counter(tuple(run.tokens) for run in runs)
    expected = {s: draws * probability(s, **settings) for s in itertools.product(range(3), repeat=LENGTH)}
    assert all(expected[sequence] > 0 for sequence in counts)
    common = [sequence for sequence in expected if expected[sequence] >= 5]
    cells = [(counts[sequence], expected[sequence]) for sequence in common]
    if (rest := draws - sum(expected[sequence] for sequence in common)) > 1e-6:
        cells.append((draws - sum(counts[sequence] for sequence in common), rest))
    accepted = sum(run.outcome.accepted for run in runs) / sum(run.outcome.drafted for run in runs)
    return chisquare(*zip(*cells, strict=True)).pvalue, accepted


# Top-k leaves 16 sequences of 81, and fewer cells need fewer draws for the same power.
@pytest.mark.parametrize(("settings", "draws"), [(WARM, 3000), (SHAPED, 1800)], ids=["warm", "shaped"])
@pytest.mark.parametrize(
    ("rule", "drafter"),
    [(rules.coupled, imitating), (rules.rejection, sampled), (rules.rejection, looked_up)],
)
def test_sequences_come_with_the_targets_exact_probabilities(rule, drafter, settings, draws):
    p_value, accepted = fit(rule, drafter, settings, draws)
    assert p_value > 0.001
    assert 0.1 < accepted < 0.95


def test_any_q_of_a_function_keeps_the_targets_probabilities():
    p_value, accepted = fit(rules.rejection, own_q, SHAPED, 1800)
    assert p_value > 0.001
    assert 0.1 < accepted < 0.95


@pytest.mark.parametrize("drafter", [sampled, looked_up, own_q])
def test_the_count_exposes_a_verifier_that_resamples_from_p(monkeypatch, drafter):
    monkeypatch.setattr(rules, "residual", lambda p, q: p)
    assert fit(rules.rejection, drafter, WARM, 700)[0] < 1e-9


@pytest.mark.parametrize(("rule", "drafter"), [(rules.coupled, imitating), (rules.rejection, sampled)])
def test_a_drafter_equal_to_the_target_is_always_accepted(rule, drafter):
    stats = decode(TARGET, PROMPT, 31, **drafter(TARGET), rule=rule, **SHAPED).outcome
    assert (stats.drafted, stats.accepted, stats.target_passes) == (20, 20, 10)


def test_greedy_rejection_gives_the_plain_tokens():
    run = decode(TARGET, PROMPT, 60, **sampled(), rule=rules.rejection)
    assert run.tokens == decode(TARGET, PROMPT, 60).tokens
    assert 0 < run.outcome.accepted < run.outcome.drafted


@pytest.mark.parametrize("uniform", [0.0, 1 - 2**-53])
def test_an_extreme_uniform_never_lets_out_a_token_of_probability_zero(uniform):
    sampler = Sampler(Sampling(temperature=1, top_k=2), 0, [0], 4)
    sampler.rng = SimpleNamespace(random=lambda: uniform)
    logits = TableLogits([np.float32([-1, 2, 1, -1])] * 2)
    tokens = list(rules.rejection([0], DraftTree(0, [0]), logits, sampler))
    assert tokens == [2 if uniform else 1]


def test_an_empty_residual_falls_back_on_p():
    p = np.array([0, 0.25, 0.75])
    assert rules.residual(p, p + 1e-16).tolist() == p.tolist()


@pytest.mark.parametrize(("rule", "drafter"), [(rules.coupled, imitating), (rules.rejection, sampled)])
@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_drafter_that_gives_nan_drafts_nothing(rule, drafter):
    broken = TableModel(3, blur=np.nan)
    run = decode(TARGET, PROMPT, 20, **drafter(broken), rule=rule, **WARM)
    assert run.tokens == decode(TARGET, PROMPT, 20, rule=rule, **WARM).tokens
    assert run.outcome.drafted == 0
