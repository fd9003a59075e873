"""/v1/completions, as evaluation harnesses use it."""

import openai
import pytest
from openai.types import Completion
from support import scripted, tiny
from support.server import serving
from tokenizers import Tokenizer
from tokenizers.processors import TemplateProcessing

PROMPTS = ["The sky is", "é", "a"]


def complete(server, prompt, **fields):
    return server.client.completions.create(model="any", prompt=prompt, **fields)


def test_every_form_of_prompt_is_continued_raw(server, library):
    ids = [library.tokenize(prompt, raw=True) for prompt in PROMPTS]
    texts = [reply.text for reply in library.generate_many(PROMPTS, raw=True, max_tokens=16)]
    for given, expected in ((PROMPTS, texts), (ids, texts), (PROMPTS[0], texts[:1]), (ids[0], texts[:1])):
        answer = Completion.model_validate(complete(server, given).to_dict(), strict=True)
        assert [(choice.index, choice.text) for choice in answer.choices] == list(enumerate(expected))
        assert answer.usage.completion_tokens == 16 * len(expected)


def test_choices_are_numbered_prompt_by_prompt_as_the_librarys_samples_are(server, library):
    fields = {"temperature": 1, "seed": 3, "n": 2}
    answer = complete(server, PROMPTS, **fields)
    singly = [choice.text for prompt in PROMPTS for choice in complete(server, prompt, **fields).choices]
    assert [choice.text for choice in answer.choices] == singly
    assert [each.text for each in library.generate_many(PROMPTS, raw=True, max_tokens=16, **fields)] == singly
    assert complete(server, PROMPTS, temperature=1.0, seed=3.0, n=2.0).choices == answer.choices
    assert (len(set(singly)), answer.usage.prompt_tokens) == (6, 13)


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_an_echo_scores_the_prompt(server, library, max_tokens):
    ids = library.tokenize("The quick brown fox jumps. " * 5, raw=True)
    answer = complete(server, [ids, ids[:1]], echo=True, logprobs=1, max_tokens=max_tokens)
    long, short = (choice.logprobs for choice in answer.choices)
    expected = library.score(ids[:1], ids[1:]) + library.generate(ids, max_tokens=1, logprobs=True).logprobs
    assert long.token_logprobs == [None, *(each.logprob for each in expected)][: len(ids) + max_tokens]
    assert answer.choices[0].text.startswith("".join(long.tokens[: len(ids)]))
    assert long.text_offset[: len(ids)] == list(range(len(ids)))
    for token, logprob, top in list(zip(long.tokens, long.token_logprobs, long.top_logprobs, strict=True))[
        1:
    ]:
        assert top[token] == logprob
        assert len(top) == (1 if logprob == max(top.values()) else 2)
    assert (len(short.tokens), short.top_logprobs[0]) == (1 + max_tokens, None)
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (len(ids) + 1, 2 * max_tokens)


@pytest.mark.parametrize(
    "fields", [{}, {"echo": True}, {"logprobs": 2}, {"echo": True, "logprobs": 0}], ids=str
)
def test_a_stream_adds_up_to_the_whole(server, fields):
    fields = fields | {"temperature": 1, "seed": 3, "n": 2}
    whole = complete(server, PROMPTS, **fields)
    *chunks, last = complete(server, PROMPTS, **fields, stream=True, stream_options={"include_usage": True})
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert ("".join(each.text for each in own), own[-1].finish_reason) == (choice.text, "length")
        for name, column in choice.logprobs or ():
            assert [value for each in own for value in getattr(each.logprobs, name)] == column
    assert last.usage.total_tokens == whole.usage.total_tokens


def test_markers_stay_in_the_text_and_the_end_can_be_ignored(tmp_path):
    script = [*scripted.THOUGHT, *scripted.ANSWER]
    with serving(scripted.save(tmp_path, script)) as server:
        [ended] = complete(server, "Hi").choices
        endless = complete(server, "Hi", max_tokens=30, extra_body={"ignore_eos": True})
    assert (ended.text, ended.finish_reason) == ("".join(script), "stop")
    assert endless.usage.completion_tokens == 30


@pytest.mark.parametrize(
    ("prompt", "fields", "cause"),
    [
        ([], {}, "prompt must be"),
        ([1, "a"], {}, "prompt must be"),
        ([[1], []], {}, "is empty"),
        ([1, 259], {}, "token id is 259"),
        (["a"] * 5, {"n": 128}, "more than 512"),
        ("a", {"max_tokens": 0}, "max_tokens is 0"),
        ("a" * 390, {"n": 128, "echo": True, "logprobs": 100}, "4,000,000 entries"),
        ("a", {"suffix": "b"}, "no fill-in-the-middle tokens"),
        ("a" * 401, {"echo": True, "logprobs": 1, "max_tokens": 0}, "context_length_exceeded"),
        ("a" * 401, {"echo": True, "max_tokens": 1}, "context_length_exceeded"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_completion_names_its_cause(server, prompt, fields, cause):
    with pytest.raises(openai.BadRequestError) as caught:
        complete(server, prompt, **fields)
    assert cause in str(caught.value.body)


def test_offsets_leave_out_a_token_that_the_tokenizer_puts_first(tmp_path):
    path = str(tiny.save(tmp_path) / "tokenizer.json")
    tokenizer = Tokenizer.from_file(path)
    tokenizer.post_processor = TemplateProcessing(single="<end> $A", special_tokens=[("<end>", tiny.END)])
    tokenizer.save(path)
    with serving(tmp_path, "--max-queue", 2) as server:
        [choice] = complete(server, "abc", echo=True, logprobs=0, max_tokens=1).choices
    assert (choice.logprobs.tokens[0], choice.logprobs.text_offset) == ("<end>", [0, 0, 1, 2, 3])


@pytest.mark.parametrize(("choice", "offsets"), [("ab", [2, 2, 3]), (" ab", [2, 3, 4])])
def test_offsets_leave_out_the_space_that_a_choice_was_scored_with(server, library, choice, offsets):
    own = {"guided_choice": [choice], "logit_bias": {library.tokenize(" ", raw=True)[0]: 100}}
    answer = complete(server, "Hi", logprobs=0, extra_body=own).choices[0]
    assert (answer.text, answer.logprobs.text_offset) == (choice, offsets)
