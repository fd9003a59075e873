import numpy as np
import pytest
import torch
import transformers
from scipy import stats

from forerun.decoding import noise
from forerun.decoding.noise import gumbel, noisy_argmax, open_uniforms, request_key
from forerun.decoding.sampling import Sampler, Sampling
from forerun.errors import ForerunError

LOGITS = np.random.default_rng(0).normal(0, 2, 50).astype(np.float32)
PROMPT, REPLY = [3, 9, 9, 41], [7, 7, 3]


def sampler(seed=0, **settings):
    return Sampler(Sampling(**settings), seed, PROMPT, len(LOGITS))


@pytest.mark.parametrize(
    ("top_k", "top_p", "min_p"), [(50, 1, 0), (7, 1, 0), (50, 0.8, 0), (50, 1, 0.1), (9, 0.9, 0.1)]
)
def test_filters_and_the_repetition_penalty_match_transformers(top_k, top_p, min_p):
    steps = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(1.4),
            transformers.TemperatureLogitsWarper(0.7),
            transformers.TopKLogitsWarper(top_k),
            transformers.TopPLogitsWarper(top_p),
            transformers.MinPLogitsWarper(min_p),
        ]
    )
    expected = steps(torch.tensor([PROMPT + REPLY]), torch.tensor(LOGITS)[None].double()).softmax(-1)[0]
    ours = sampler(temperature=0.7, top_k=top_k, top_p=top_p, min_p=min_p, repetition_penalty=1.4)
    np.testing.assert_allclose(ours.distribution(LOGITS, PROMPT + REPLY), expected, rtol=1e-9)


def test_presence_and_frequency_count_the_reply_and_not_the_prompt():
    scores = LOGITS.astype(float)
    scores[[7, 3, 20]] += [-0.5 - 2 * 0.25, -0.5 - 0.25, 1.5]
    ours = sampler(temperature=1, presence_penalty=0.5, frequency_penalty=0.25, logit_bias={20: 1.5})
    np.testing.assert_allclose(
        ours.distribution(LOGITS, PROMPT + REPLY), np.exp(scores) / np.exp(scores).sum()
    )


@pytest.mark.parametrize(
    "settings", [{"temperature": 5e-324}, {"temperature": 1, "top_p": 1e-9}, {"temperature": 1, "min_p": 1}]
)
@pytest.mark.filterwarnings("error")
def test_the_narrowest_settings_are_greedy(settings):
    assert {sampler(seed, **settings).choose(LOGITS, PROMPT) for seed in range(20)} == {LOGITS.argmax()}


def test_uniforms_lie_in_the_open_interval():
    assert open_uniforms(np.array([0, 2**64 - 1], np.uint64)).tolist() == [2**-53, 1 - 2**-53]


def test_noise_is_gumbel_and_unrelated_between_positions_keys_and_neighbours():
    ids = np.arange(50_000)
    drawn = gumbel(1, 5, ids)
    assert stats.kstest(drawn, "gumbel_r").pvalue > 0.001
    for other in (gumbel(1, 6, ids), gumbel(2, 5, ids), gumbel(1, 5, ids + 1)):
        assert abs(np.corrcoef(drawn, other)[0, 1]) < 0.02


def test_a_tokens_noise_does_not_depend_on_which_others_are_asked_for():
    few = np.int32([977, 3, 64])
    assert gumbel(1, 5, few).tolist() == gumbel(1, 5, np.arange(1000))[few].tolist()


@pytest.mark.parametrize(("lead", "dropped"), [(0, 0), (9, 0), (9, 0.9), (60, 0)])
def test_the_shortcut_picks_what_noise_on_every_token_would(lead, dropped):
    rng, ids = np.random.default_rng(0), np.arange(9000)
    scores = np.where(rng.random(len(ids)) < dropped, -np.inf, rng.normal(0, 1, len(ids)))
    scores[8500] = lead
    for position in range(100):
        assert noisy_argmax(scores, 1, position) == (scores + gumbel(1, position, ids)).argmax()


def test_no_noise_passes_the_bounds_that_the_shortcut_counts_on():
    highest = -np.log(-np.log(open_uniforms(np.array([noise._LUCKY - 1, 2**64 - 1], np.uint64))))
    assert (highest < [noise._USUAL_NOISE, noise._MOST_NOISE]).all()


def test_the_key_follows_the_seed_the_prompt_and_the_choice():
    keys = {request_key(1, [1, 2]), request_key(2, [1, 2]), request_key(1, [1, 3]), request_key(1, [1, 2], 1)}
    assert len(keys) == 4


def test_a_draft_token_that_overtaxes_the_grammar_leaves_the_choice_alone():
    class Brittle:
        """As llguidance's matcher, it stays broken once a reply has passed one of its limits."""

        broken = False

        def copy(self):
            return Brittle()

        def allowed(self, reply):
            self.broken |= 2 in reply
            if self.broken:
                raise ForerunError("too many items")
            return np.array([False, True, True])

    sampler, logits = Sampler(Sampling(), 0, [0], 3, grammar=Brittle()), np.float32([3, 2, 1])
    sampler.imitate(np.int32([0, 1, 2]), logits, [0, 2])
    assert sampler.choose(logits, [0, 1]) == 1
