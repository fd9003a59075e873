"""Appendix A.5 of the paper."""

from functools import partial

import numpy as np
import pytest
from scipy.stats import chisquare
from support.table import TableLogits, TableModel, decode

import forerun
from forerun.decoding import rules
from forerun.decoding.request import DraftSettings
from forerun.decoding.sampling import Sampler, Sampling
from forerun.decoding.tree import DraftTree

P, Q = np.array([0.5, 0.3, 0.14, 0.06, 0.0]), np.array([0.05, 0.05, 0.2, 0.6, 0.1])
DRAWS = 6000


@pytest.mark.parametrize("lenience", [1, 0.5, 0.2])
def test_no_token_comes_out_above_p_over_l(lenience):
    sampler = Sampler(Sampling(temperature=1), 0, [0], len(P))
    with np.errstate(divide="ignore"):
        logits = TableLogits([np.log(P).astype(np.float32)] * 2)
    counts = np.zeros(len(P))
    for _ in range(DRAWS):
        chain = DraftTree(0, [sampler.draw(Q)])
        chain.drawn_from[1] = Q
        counts[next(rules.rejection([0], chain, logits, sampler, lenience))] += 1

    bound = P / lenience
    assert (counts / DRAWS <= bound + 4 * np.sqrt(bound / DRAWS)).all()
    assert counts[3] / DRAWS == pytest.approx(bound[3], rel=0.12), "the drafter's favourite reaches its bound"
    kept, rest = np.minimum(Q, bound), np.maximum(P - lenience * Q, 0)
    expected = kept + (1 - kept.sum()) * rest / rest.sum()
    assert chisquare(counts[:4], DRAWS * expected[:4]).pvalue > 0.001


def test_greedy_lenience_takes_only_tokens_within_l_of_the_best():
    target, small, prompt = TableModel(12), TableModel(12, blur=1), [1, 2]

    accepted = []
    for lenience in (1, 0.5, 0.1):
        rule = partial(rules.lenient_greedy, lenience=lenience)
        run = decode(target, prompt, 300, draft=DraftSettings(3, sampled=True), small=small, rule=rule)
        rows = [np.exp(target.logits((*prompt, *run.tokens[:i]))) for i in range(300)]
        least = min(p[token] / p.max() for p, token in zip(rows, run.tokens, strict=True))
        assert lenience <= least < 1.2 * lenience
        accepted.append(run.outcome.accepted)
    assert accepted[0] < accepted[1] < accepted[2]


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_lenient_reply_accepts_more_and_is_marked_inexact(target, temperature):
    model = forerun.load(target, draft="quantized")
    settings = {"max_tokens": 120, "temperature": temperature, "seed": 1, "rule": "rejection"}
    strict, lenient = (model.generate("Hi", lenience=each, **settings) for each in (1, 0.05))
    assert (strict.exact, lenient.exact) == (True, False)
    assert lenient.stats.target_passes < strict.stats.target_passes
    assert model.generate("Hi", lenience=0.05, speculate=False, **settings).exact


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"lenience": 0.5}, "pass rule='rejection'"),
        ({"lenience": 0, "rule": "rejection"}, "above 0"),
        ({"lenience": 1.5, "rule": "rejection"}, "up to 1"),
    ],
)
def test_lenience_needs_its_rule_and_its_range(target, settings, cause):
    with pytest.raises(forerun.ForerunError, match=cause):
        forerun.load(target).generate("Hi", **settings)
