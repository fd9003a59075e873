"""`logits_processors` and `stop_when`: when they are called, what they may do, and how they fail."""

import asyncio
import math
from functools import partial

import numpy as np
import pytest
import torch
import transformers
from support import scripted, tiny
from support.architectures import PROMPT, build, reference

import forerun
from forerun import ForerunError
from forerun.engines.cpu.engine import CpuEngine

SIZE = tiny.CONFIG["vocab_size"]
SHORT = {"max_tokens": 20, "seed": 1, "ignore_eos": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("functions"), generation={"eos_token_id": tiny.END})


@pytest.fixture(scope="module")
def model(folder):
    with forerun.load(folder, draft="quantized", threads=1) as model:
        yield model


@pytest.fixture(scope="module")
def speaker(tmp_path_factory):
    with forerun.load(scripted.save(tmp_path_factory.mktemp("speaker")), threads=1) as model:
        yield model


class Counter:
    """A call too many or too early would change the token that it favours."""

    def __init__(self):
        self.ids, self.logits, self.replies = [], [], []

    def __call__(self, ids, logits):
        self.ids.append(ids)
        self.logits.append(logits)
        return logits + 9 * (np.arange(len(logits)) == len(self.ids) % 200) * (len(self.ids) % 3 == 0)

    def stop(self, so_far):
        self.replies.append(so_far)

    @property
    def settings(self):
        return {"logits_processors": [self], "stop_when": self.stop, **SHORT}


@pytest.mark.parametrize("temperature", [0, 0.7])
@pytest.mark.parametrize(
    "how",
    [{"draft_tokens": 5}, {"rule": "rejection"}, {"rule": "rejection", "lenience": 0.3}],
    ids=["coupled", "rejection", "lenient"],
)
def test_each_function_is_called_once_for_each_token_under_every_rule(model, how, temperature):
    counter = Counter()
    reply = model.generate([1, 2], temperature=temperature, **how, **counter.settings)
    tokens = reply.token_ids
    assert 0 < reply.stats.accepted < reply.stats.drafted
    assert counter.ids == [[1, 2, *tokens[:count]] for count in range(20)]
    assert [each.token_ids for each in counter.replies] == [tokens[: count + 1] for count in range(20)]
    assert tokens != model.generate([1, 2], temperature=temperature, **how, **SHORT).token_ids


def test_a_failed_batch_that_runs_again_calls_nothing_again(model, monkeypatch):
    run, failures = CpuEngine.run, []

    def only_alone(engine, batch):
        if len(batch) > 1:
            failures.append(engine)
            raise RuntimeError("no batches")
        return run(engine, batch)

    alone, together = [Counter(), Counter()], [Counter(), Counter()]
    expected = [model.generate([i], speculate=False, **each.settings) for i, each in enumerate(alone)]
    monkeypatch.setattr(CpuEngine, "run", only_alone)
    replies = model.generate_many([[0], [1]], draft_tokens=3, per_prompt=[each.settings for each in together])
    assert [*map(tiny.exact, replies)] == [*map(tiny.exact, expected)]
    assert model._frontend.engine in failures  # Replies with functions of their own share passes.
    for plain, batched in zip(alone, together, strict=True):
        assert (plain.ids, plain.replies) == (batched.ids, batched.replies)
        assert np.array_equal(plain.logits, batched.logits)


def test_replies_that_share_a_function_call_it_as_a_loop_would(model):
    looped, shared, prompts = Counter(), Counter(), [[token] * token for token in (30, 1, 9, 2, 5)]
    expected = [model.generate(prompt, speculate=False, **looped.settings) for prompt in prompts]
    replies = model.generate_many(prompts, **shared.settings)
    assert [*map(tiny.exact, replies)] == [*map(tiny.exact, expected)]
    assert (shared.ids, shared.replies) == (looped.ids, looped.replies)


def test_samples_that_share_a_function_run_in_turns(model):
    counter = Counter()
    replies = model.generate_many([[1]], n=3, temperature=1, **counter.settings)
    assert counter.ids == [[1, *reply.token_ids[:count]] for reply in replies for count in range(20)]
    assert len({tuple(reply.token_ids) for reply in replies}) == 3


def test_replies_that_wait_for_their_turn_take_no_memory(model):
    loads = []
    model.generate_many([[1]] * 30, max_tokens=1, stop_when=lambda _: loads.append(model._frontend.load))
    assert {load.running for load in loads} == {1}
    assert max(load.waiting for load in loads) <= 2


def in_place(ids, logits):
    logits[7] += 64
    ids.clear()
    return logits


def only_seven(value):
    return np.where(np.arange(SIZE) == 7, value, 0)


KEPT = only_seven(64.0)


@pytest.mark.parametrize(
    "processor",
    [
        in_place,
        lambda ids, logits: KEPT,
        lambda ids, logits: only_seven(64).tolist(),
        lambda ids, logits: torch.tensor(KEPT, dtype=torch.bfloat16, requires_grad=True),
        lambda ids, logits: logits + only_seven(math.inf),
    ],
    ids=["in place", "its own array", "a list", "a tensor", "inf"],
)
def test_a_processor_may_return_any_array_and_the_logprobs_stay_raw(model, processor):
    reply = model.generate([1], logits_processors=[processor], temperature=0.5, logprobs=True, **SHORT)
    assert reply.token_ids == [7] * 20
    assert reply.logprobs == model.score([1], [7] * 20)
    assert np.array_equal(KEPT, only_seven(64))


def test_processors_run_in_order_between_the_penalties_and_the_temperature(model):
    first, second = Counter(), Counter()
    settings = {"logit_bias": {5: 2.0}, "bad_words_ids": [[6]], "temperature": 0.5, "top_k": 1}
    model.generate(
        [1], logits_processors=[first, lambda ids, logits: 2 * logits, second], max_tokens=1, **settings
    )
    model.generate([1], logits_processors=[raw := Counter()], max_tokens=1)
    raw.logits[0][[5, 6]] += [2, -np.inf]
    assert np.array_equal(first.logits[0], raw.logits[0])
    assert np.array_equal(second.logits[0], 2 * raw.logits[0])


def test_a_processor_that_changes_nothing_changes_no_bit(model):
    settings = {"temperature": 1.3, "repetition_penalty": 1.1, "logprobs": True, **SHORT}
    same = model.generate([1], logits_processors=[lambda ids, logits: logits], **settings)
    assert tiny.exact(same) == tiny.exact(model.generate([1], **settings))


def test_a_grammar_holds_whatever_a_processor_returns(model):
    schema = {"schema": {"const": [7]}, "thinking": False}
    with np.errstate(invalid="ignore"):
        for processor in (
            lambda ids, logits: KEPT,
            lambda ids, logits: np.where(logits > -np.inf, 0, np.nan),
        ):
            assert model.generate("Hi", logits_processors=[processor], **schema).text.strip() == "[7]"
    with pytest.raises(ForerunError, match="logits_processors ban every token"):
        model.generate("Hi", logits_processors=[lambda ids, logits: np.where(KEPT, 0, -np.inf)], **schema)


@pytest.mark.parametrize(
    "constraint", [{"regex": "abcd[ef]gh"}, {"grammar": 'root ::= "abcd" [ef] "gh"'}], ids=" ".join
)
def test_the_tokens_that_a_grammar_forces_are_shown_to_the_functions_too(model, constraint):
    counter = Counter()
    reply = model.generate([1], **constraint, **counter.settings | {"ignore_eos": False})
    assert reply.text in ("abcdegh", "abcdfgh")
    assert counter.ids == [[1, *reply.token_ids[:count]] for count in range(8)]
    assert [each.text for each in counter.replies] == [reply.text[:count] for count in range(1, 9)]
    assert [np.isfinite(logits).sum() for logits in counter.logits] == [1, 1, 1, 1, 2, 1, 1, 1]


def test_the_thinking_budget_closes_the_thinking_though_a_processor_bans_that(speaker):
    calls = []

    def never_done(ids, logits):
        calls.append(ids)
        logits[speaker.tokenize("</think>", raw=True)] = -np.inf
        return logits

    reply = speaker.generate("Hi", thinking_budget=1, logits_processors=[never_done], max_tokens=6)
    assert (reply.reasoning, reply.text[:6], len(calls)) == ("The user asks", "Let me", 6)


def fail(*arguments):
    raise StopIteration("no more\nluck")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (
            {"logits_processors": [in_place, fail]},
            r"logits_processors\[1\] failed \(StopIteration: no more luck",
        ),
        ({"stop_when": fail}, r"stop_when failed \(StopIteration: no more luck"),
        ({"stop_when": lambda so_far: np.zeros(2)}, "stop_when failed .*truth value"),
        ({"logits_processors": [lambda ids, logits: None]}, "returned None; return the logits"),
        ({"logits_processors": [lambda ids, logits: logits > 0]}, "return the logits, as numbers"),
        ({"logits_processors": [lambda ids, logits: logits[None]]}, r"shape \(1, 259\).* shape \(259,\)"),
        ({"logits_processors": [lambda ids, logits: 0.5]}, r"shape \(\)"),
        ({"logits_processors": [lambda ids, logits: only_seven(np.nan)]}, "NaN for token 7"),
        ({"logits_processors": [lambda ids, logits: logits - np.inf]}, "ban every token"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_function_that_fails_ends_only_its_own_request(model, settings, words):
    async def three():
        calls = (model.agenerate([1], **SHORT | each) for each in ({}, settings, {}))
        return await asyncio.gather(*calls, return_exceptions=True)

    before, error, after = asyncio.run(three())
    assert tiny.exact(before) == tiny.exact(after) == tiny.exact(model.generate([1], **SHORT))
    with pytest.raises(ForerunError, match=f"^[^\n]*{words}[^\n]*$"):
        raise error
    assert isinstance(error.__cause__, StopIteration | ValueError) == ("failed" in words)


def test_a_function_may_call_another_model_but_not_its_own(model, speaker):
    for call in (partial(model.generate, [1]), partial(model.score, [1], [2]), partial(model.astream, [1])):
        for settings in (
            {"logits_processors": [lambda *_, call=call: call()]},
            {"stop_when": lambda _, call=call: call()},
        ):
            with pytest.raises(ForerunError, match="cannot call the model that runs it"):
                model.generate([1], **settings)
    assert len(model.generate([1], stop_when=lambda so_far: speaker.generate("Hi").text).token_ids) == 1


def test_a_function_that_waits_for_a_stream_of_its_model_hangs_nothing(model):
    with model.stream([2], **SHORT) as stream, pytest.raises(ForerunError, match="cannot call the model"):
        model.generate([1], stop_when=lambda so_far: list(stream))


async def later(so_far):
    return False


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"logits_processors": in_place}, "a list of functions"),
        ({"logits_processors": [in_place, "top_k"]}, r"logits_processors\[1\] is 'top_k'"),
        ({"stop_when": later}, "neither async nor a class"),
        ({"stop_when": Counter}, "neither async nor a class"),
        (
            {"logits_processors": [in_place], "num_beams": 2},
            "Beam search cannot be combined with logits_proc",
        ),
        ({"stop_when": bool.__call__, "num_beams": 2}, "Beam search cannot be combined with stop_when"),
    ],
)
def test_what_cannot_work_is_refused_before_it_runs(model, settings, words):
    with pytest.raises(ForerunError, match=words):
        model.generate([1], **settings)


@pytest.mark.parametrize(
    "more",
    [{}, {"raw": True}, {"stop": ["me too", "</think>!"]}, {"tools": [scripted.WEATHER]}],
    ids=" ".join,
)
def test_stop_when_leaves_the_reply_that_max_tokens_would(speaker, more):
    for count in range(1, 12):
        cut, seen = speaker.generate("Hi", max_tokens=count, seed=0, logprobs=True, **more), []

        def enough(so_far, count=count, seen=seen):
            seen.append(so_far)
            return len(so_far.logprobs) == count

        stream = speaker.stream("Hi", stop_when=enough, seed=0, logprobs=True, **more)
        pieces, reply = list(stream), stream.reply
        assert scripted.added_up(pieces) == scripted.added_up([], reply) == scripted.added_up([], cut)
        assert (reply.token_ids, reply.stats.reasoning_tokens) == (cut.token_ids, cut.stats.reasoning_tokens)
        for length, so_far in enumerate(seen[:-1], 1):
            assert scripted.added_up([], so_far) == scripted.added_up(pieces[:length])
        in_call = "tools" in more and count > 6
        assert reply.finish_reason in (("length", "tool_calls") if in_call else ("stop",)), count


def test_stop_when_waits_for_min_tokens(model):
    assert len(model.generate([1], stop_when=lambda so_far: True, min_tokens=4).token_ids) == 4


@pytest.mark.parametrize("kind", ["gpt2", "bart"])
def test_the_processors_of_transformers_give_its_own_reply(kind):
    def processors():
        class Every(transformers.LogitsProcessor):
            calls = 0

            def __call__(self, input_ids, scores):
                self.calls += 1
                scores[:, [self.calls + 20]] = torch.tensor([50.0 if self.calls % 4 == 0 else 0.0])
                return scores

        mark = transformers.WatermarkLogitsProcessor(target.config.vocab_size, "cpu", bias=0.3)
        return transformers.LogitsProcessorList([mark, transformers.NoRepeatNGramLogitsProcessor(2), Every()])

    target = build(kind)
    expected = reference(target, PROMPT, 16, logits_processor=processors())
    lead = 1 if kind == "bart" else len(PROMPT)
    with forerun.load(target, draft=tiny.oracle(lead, expected, right=2, length=4)) as model:
        reply = model.generate(PROMPT, logits_processors=processors(), max_tokens=16, draft_tokens=4)
        assert reply.token_ids == expected != model.generate(PROMPT, max_tokens=16).token_ids
        assert 0 < reply.stats.accepted < reply.stats.drafted
