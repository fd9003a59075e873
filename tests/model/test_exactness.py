"""The promise at its edges, through the public surface. test_promise.py draws random cases."""

import itertools
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import tiny
from support.tiny import exact, oracle

import forerun

PROMPT = "the cat sat on the mat, the cat sat"
GREEDY = {"max_tokens": 40, "top_logprobs": 2, "seed": 1}
SAMPLED = GREEDY | {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.01, "repetition_penalty": 1.2}
SAMPLED |= {"presence_penalty": 0.3, "frequency_penalty": 0.2, "logit_bias": {70: 2.0}}
both = pytest.mark.parametrize("settings", [GREEDY, SAMPLED], ids=["greedy", "sampled"])


def plain(folder, prompt=PROMPT, **settings):
    return forerun.load(folder, draft="lookup", threads=1).generate(prompt, speculate=False, **settings)


def knowing(folder, reply, **script):
    """The model, with a draft function that knows `reply`."""
    return forerun.load(folder, draft=oracle(reply.stats.prompt_tokens, reply.token_ids, **script))


@both
@pytest.mark.parametrize("draft", ["model", "quantized", "function"])
def test_every_drafter_gives_the_plain_bits_with_draft_tokens_accepted(target, isa, draft, settings):
    expected = plain(target, **settings)
    if draft == "function":
        model = knowing(target, expected, right=2, length=5)
    else:
        model = forerun.load(target, draft=target if draft == "model" else draft, threads=3)
    reply = model.generate(PROMPT, draft_tokens=4, **settings)
    assert exact(reply) == exact(expected)
    assert reply.stats.accepted >= 10
    assert reply.stats.target_passes == 39 - reply.stats.accepted
    assert exact(model.generate(PROMPT, **settings)) == exact(expected)


def test_lookup_drafts_a_repeating_reply(target):
    settings = GREEDY | {"logit_bias": {70: 100}}
    reply = forerun.load(target, draft="lookup").generate(PROMPT, draft_tokens=4, **settings)
    assert exact(reply) == exact(plain(target, **settings))
    assert reply.stats.accepted > 20


def test_a_prediction_is_followed_past_its_edits(target):
    letters = {
        "max_tokens": 120,
        "temperature": 2.0,
        "seed": 1,
        "logit_bias": dict.fromkeys(range(64, 90), 100),
    }
    expected = plain(target, **letters)
    text = expected.text
    edited = text[:30] + "0123" + text[33:70] + text[80:]
    reply = forerun.load(target).generate(PROMPT, prediction=edited, draft_tokens=8, **letters)
    assert exact(reply) == exact(expected)
    assert reply.stats.accepted > 85


@pytest.mark.parametrize("where", ["config", "generation config"])
def test_any_of_several_end_tokens_ends_an_accepted_run(tmp_path, target, where):
    whole = plain(target, **SAMPLED)
    ids = whole.token_ids
    early, late = [i for i in range(4, 40) if ids[i] not in ids[:i]][:2]
    ends = {"eos_token_id": [258, ids[late], ids[early]]}
    folder = tiny.save(tmp_path, **ends) if where == "config" else tiny.save(tmp_path, generation=ends)
    stream = knowing(folder, whole).stream(PROMPT, draft_tokens=30, **SAMPLED)
    assert [token for piece in stream for token in piece.token_ids] == ids[: early + 1]
    reply = stream.reply
    assert exact(reply) == exact(plain(folder, **SAMPLED))
    assert (reply.finish_reason, reply.stats.new_tokens, reply.stats.target_passes) == ("stop", early + 1, 1)
    assert reply.text == plain(target, **SAMPLED | {"max_tokens": early}).text


@pytest.fixture(scope="module")
def reciter(tmp_path_factory):
    """A model that goes on from "A" with "b😀中cSTOPe<end>", and those tokens."""
    folder = tiny.save(tmp_path_factory.mktemp("reciter"))
    ids = forerun.load(folder).tokenize("Ab😀中cSTOPe<end>", raw=True)

    def recite(tensors):
        for name, tensor in tensors.items():
            tensor[...] = "norm" in name
        for place, (token, following) in enumerate(itertools.pairwise(ids)):
            tensors["model.embed_tokens.weight"][token, place] = tensors["lm_head.weight"][
                following, place
            ] = 1

    return tiny.save(folder, edit=recite), ids[1:]


@pytest.mark.parametrize("guesses", [0, 1, 2, 5, 20])
@pytest.mark.parametrize(
    ("settings", "text", "count"),
    [
        ({"stop": "STOP"}, "b😀中c", 13),
        ({"stop": ["STOPx", "中"]}, "b😀", 8),
        ({"stop": "e<end>"}, "b😀中cSTOP", 15),
        ({"stop": "STOP", "max_tokens": 11}, "b😀中cST", 11),
        ({"max_tokens": 7}, "b😀", 7),
        ({"max_tokens": 1}, "b", 1),
    ],
)
def test_pieces_add_up_with_no_broken_character_or_stop_string(reciter, guesses, settings, text, count):
    folder, ids = reciter
    stream = forerun.load(folder, draft=oracle(1, ids)).stream(
        "A", raw=True, draft_tokens=guesses, **settings
    )
    pieces = list(stream)
    assert "".join(piece.text for piece in pieces) == stream.reply.text == text
    assert [piece.token_ids[0] for piece in pieces] == stream.reply.token_ids == ids[:count]
    assert stream.reply.finish_reason == ("length" if "max_tokens" in settings else "stop")
    assert sum(piece.guessed for piece in pieces) == stream.reply.stats.accepted
    assert bool(stream.reply.stats.accepted) == (guesses > 0 and count > 1)


def test_threads_that_call_at_once_get_their_own_replies(target):
    model = forerun.load(target, draft="quantized")
    prompts = [PROMPT[:length] for length in range(1, 25)]
    with ThreadPoolExecutor(6) as pool:
        replies = list(pool.map(lambda prompt: model.generate(prompt, draft_tokens=3, **SAMPLED), prompts))
    assert [exact(reply) for reply in replies] == [
        exact(plain(target, prompt, **SAMPLED)) for prompt in prompts
    ]


def test_scores_are_the_bits_that_generating_gave(target):
    reply = plain(target, max_tokens=170, temperature=1.5, logprobs=True)
    assert forerun.load(target).score(PROMPT, reply.token_ids) == reply.logprobs


def padded(tensors):
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        tensors[name] = np.concatenate([tensors[name], tensors[name][:41] * 1.1])


@pytest.mark.parametrize("rule", ["coupled", "rejection"])
@pytest.mark.parametrize("larger", ["target", "drafter"])
def test_tables_padded_to_different_sizes_work_both_ways(tmp_path, target, larger, rule):
    tiny.change_config(tiny.save(tmp_path, edit=padded), vocab_size=300)
    model, draft = (tmp_path, target) if larger == "target" else (target, tmp_path)
    settings = GREEDY | {"repetition_penalty": 1.3, "max_tokens": 80}
    reply = forerun.load(model, draft=draft).generate(PROMPT, rule=rule, draft_tokens=3, **settings)
    assert exact(reply) == exact(plain(model, **settings))
    assert reply.stats.accepted > 0
    assert (max(reply.token_ids) >= 259) == (larger == "target")


@pytest.mark.parametrize("context", [1, 24, 70])
def test_the_request_outlasts_a_drafter_with_a_shorter_context(tmp_path, target, context):
    model = forerun.load(target, draft=tiny.save(tmp_path, max_position_embeddings=context))
    reply = model.generate(PROMPT, draft_tokens=4, **SAMPLED)
    assert exact(reply) == exact(plain(target, **SAMPLED))
    assert reply.stats.drafted >= 30


def test_a_tree_never_passes_the_contexts_end(target):
    whole = plain(target, **GREEDY)
    model = forerun.load(target, draft=target, context_length=whole.stats.prompt_tokens + 9)
    reply = model.generate(PROMPT, draft_tokens=20, **GREEDY)
    assert (reply.token_ids, reply.finish_reason) == (whole.token_ids[:9], "length")


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_can_use_the_model(target):
    model = forerun.load(target, threads=2)
    expected = model.generate(PROMPT, **GREEDY)
    if (child := os.fork()) == 0:
        status = 1
        try:
            status = int(exact(model.generate(PROMPT, **GREEDY)) != exact(expected))
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
