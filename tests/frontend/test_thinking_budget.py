import json

import pytest
from support import scripted, tiny
from support.formats import FORMATS
from support.scripted import ANSWER, CALL, WEATHER

import forerun
from forerun import ForerunError

WORDS = [" one", " two", " three", " four", " five"]
SCRIPT, TEXT = ["<think>", *WORDS, "</think>", *ANSWER], "Let me look it up."
OPENED = {"chat_template_kwargs": {"opening": "<think>"}}


def anchored(**thinking):
    return {"response_template": {"start_anchor": "<assistant>", "fields": {"thinking": thinking}}}


KINDS = {
    "plain markers": (SCRIPT, {}),
    "special markers": (SCRIPT, {"special": ("<think>", "</think>")}),
    "markers in pieces": (["<thi", "nk>", *WORDS, "</th", "ink>", *ANSWER], {}),
    "a response template": (SCRIPT, anchored(open_pattern=r"<think>\s*", close="</think>")),
    "gemma 4": (
        ["<|channel>", "thought", *WORDS, "<channel|>", *ANSWER],
        {"special": ("<|channel>", "<channel|>"), "chat_template": FORMATS["gemma 4"].template},
    ),
}


def load(folder, script=SCRIPT, **config):
    return forerun.load(scripted.save(folder, script, **config), threads=1)


def ids(model, text):
    return model.tokenize(text, raw=True)


def parts(reply):
    return reply.reasoning, reply.text, reply.stats.reasoning_tokens


@pytest.fixture(scope="module", params=KINDS)
def each(request, tmp_path_factory):
    script, config = KINDS[request.param]
    with load(tmp_path_factory.mktemp("each"), script, **config) as model:
        yield model, script


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    with load(tmp_path_factory.mktemp("thinker")) as model:
        yield model


@pytest.mark.parametrize("budget", [0, 1, 4, 5, 6, None])
def test_the_models_own_marker_closes_the_thinking_and_the_answer_follows(each, budget):
    model, script = each
    reply, kept = model.generate("Hi", thinking_budget=budget), WORDS[:budget]
    assert parts(reply) == ("".join(kept).strip(), TEXT, len(kept))
    opening, rest = script[: script.index(WORDS[0])], script[script.index(WORDS[-1]) + 1 :]
    is_cut = budget is not None and budget <= len(WORDS)
    said = [*opening, *kept, "\n" * is_cut, *rest]
    assert reply.token_ids == [*ids(model, "".join(said)), tiny.END]


@pytest.mark.parametrize("more", [{}, {"schema": {"const": 7}, "thinking": True}], ids=["free", "schema"])
def test_a_model_that_says_anything_keeps_to_the_budget_and_is_left_alone_below_it(each, more):
    model, script = each
    tokens = ids(model, "".join(script) + "\n<")
    bias = dict.fromkeys(tokens, 90) | dict.fromkeys(ids(model, script[0]), 100)
    settings = {"temperature": 11, "top_k": len(tokens), "logit_bias": bias, "max_tokens": 16, "seed": 1}
    free, wide, tight = (
        model.generate_many(list("abcdefgh"), thinking_budget=budget, speculate=False, **settings, **more)
        for budget in (None, 16, 2)
    )
    assert [*map(tiny.exact, wide)] == [*map(tiny.exact, free)]
    assert max(each.stats.reasoning_tokens for each in tight) == 2
    assert max(each.stats.reasoning_tokens for each in free) > 2


def test_a_line_that_has_ended_gets_no_second_line_break(thinker):
    bias = dict.fromkeys(ids(thinker, "\n"), 100)
    reply = thinker.generate("Hi", thinking_budget=2, logit_bias=bias, max_tokens=3, **OPENED)
    assert reply.token_ids == ids(thinker, "\n\n</think>")


def test_only_the_new_tokens_of_an_open_thinking_count(thinker):
    assert parts(thinker.generate("Hi", thinking_budget=2, **OPENED)) == ("one two", TEXT, 2)
    assert parts(thinker.generate("Hi", thinking_budget=0, **OPENED)) == ("", TEXT, 0)
    for begun, expected in (("<think> one two", (" three", TEXT, 1)), ("So <think> one", None)):
        messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": begun}]
        free = thinker.generate(messages, continue_final_message=True)
        reply = thinker.generate(messages, continue_final_message=True, thinking_budget=1)
        assert parts(reply) == (expected or parts(free))


def test_the_thinking_cannot_open_again_and_no_bias_keeps_it_open(each):
    model, script = each
    opener, closer = script[0], script[script.index(WORDS[-1]) + 1]
    bias = {ids(model, opener)[0]: 100, ids(model, closer)[0]: False}
    opening = "".join(script[: script.index(WORDS[0])])
    settings = {"logit_bias": bias, "chat_template_kwargs": {"opening": opening}, "max_tokens": 6}
    reply = model.generate("Hi", thinking_budget=0, **settings)
    assert reply.reasoning == ""
    assert reply.text.startswith("Let me")


@pytest.mark.parametrize("character", ["é", "語", "😀"])
def test_a_character_is_finished_first(thinker, character):
    """The penalty spends one byte after another, and then another character would begin."""
    tokens = ids(thinker, character + "\u0400")
    bias = {token: 100 - 0.1 * place for place, token in enumerate(tokens)}
    bias[ids(thinker, " one")[0]] = False
    reply = thinker.generate(
        "Hi", thinking_budget=1, logit_bias=bias, presence_penalty=2, max_tokens=6, **OPENED
    )
    assert (reply.reasoning, reply.stats.reasoning_tokens) == (character, len(character.encode()))


@pytest.mark.parametrize("constraint", [{}, {"regex": "a+"}, {"schema": {"const": 7}}], ids=str)
def test_a_character_is_never_finished_as_a_surrogate(thinker, constraint):
    """Its last byte is the likeliest second one, and would begin U+D8C0 there."""
    first, second, last = ids(thinker, character := "\ud7a3")
    bias = {first: 100, last: 99, second: 98, ids(thinker, " one")[0]: False}
    settings = {"thinking_budget": 1, "logit_bias": bias, "presence_penalty": 0.5, "max_tokens": 6}
    assert thinker.generate("Hi", **settings, **constraint, **OPENED).reasoning == character


@pytest.mark.parametrize("opening", [{}, OPENED], ids=str)
def test_a_schema_or_a_call_follows(thinker, opening):
    reply = thinker.generate("Hi", schema={"const": [7]}, thinking_budget=2, **opening)
    assert (*parts(reply), reply.finish_reason) == ("one two", "[7]", 2, "stop")
    tools = [{"type": "function", "function": {"name": "wait"}}]
    reply = thinker.generate("Hi", tools=tools, tool_choice=tools[0], thinking_budget=2, **opening)
    assert (reply.reasoning, reply.finish_reason) == ("one two", "tool_calls")


@pytest.mark.parametrize("choice", ["required", "auto"])
def test_a_call_within_the_thinking_may_be_cut_anywhere(tmp_path, choice):
    tools = [{"type": "function", "function": WEATHER["function"] | {"strict": True}}]
    with load(tmp_path, ["<think>", " one\n", *CALL, "</think>"]) as model:
        # After the marker it calls again, and after a call it ends.
        bias = {ids(model, "</think>")[0]: False, ids(model, CALL[0])[0]: 2, tiny.END: -29}
        settings = {"tools": tools, "tool_choice": choice, "parallel_tool_calls": False, "logit_bias": bias}
        for budget in range(1, 7):
            reply = model.generate("Hi", thinking_budget=budget, max_tokens=40, **settings)
            [call] = reply.tool_calls
            assert (json.loads(call["function"]["arguments"]), reply.text) == ({"city": "Paris"}, "")
            assert reply.reasoning == "".join([" one\n", *CALL][:budget]).strip()


def test_a_marker_in_a_calls_argument_stays(tmp_path):
    script = [*SCRIPT[:-2], *CALL[:2], '"<thi', "nk> a", " b", '"}}\n', CALL[-1]]
    with load(tmp_path, script, **anchored(open="<think>", close="</think>")) as model:
        [call] = model.generate("Hi", tools=[WEATHER], thinking_budget=1).tool_calls
    assert json.loads(call["function"]["arguments"]) == {"city": "<think> a b"}


def test_the_forced_marker_is_drafted(tmp_path):
    with forerun.load(tiny.save(tmp_path), draft="quantized", threads=1) as model:
        settings = {"thinking_budget": 2, "max_tokens": 14, "temperature": 1, "seed": 1, **OPENED}
        pieces = list(model.stream("Hi", draft_tokens=16, rule="rejection", **settings))
        tokens, marker = [piece.token_ids[0] for piece in pieces], ids(model, "</think>")
    start = tokens.index(marker[0])
    assert tokens[start : start + 8] == marker
    assert all(piece.guessed for piece in pieces[start + 1 : start + 8])


def test_a_model_that_does_not_think_is_left_alone(target):
    with forerun.load(target, threads=1) as model:
        for settings in ({}, {"raw": True}, {"schema": {"const": "<think>"}}):
            free, bounded = (
                model.generate("Hi", max_tokens=12, thinking_budget=budget, **settings)
                for budget in (None, 0)
            )
            assert (tiny.exact(bounded), bounded.stats.reasoning_tokens) == (tiny.exact(free), 0)


def test_a_budget_that_could_not_hold_is_refused(thinker, tmp_path):
    with pytest.raises(ForerunError, match="thinking_budget needs the chat template"):
        thinker.generate("Hi", raw=True, thinking_budget=9)
    with load(tmp_path, **anchored(open="<think>", close_pattern="</think>|</thought>")) as model:
        assert model.generate("Hi", reasoning_effort="low").text == TEXT
        with pytest.raises(ForerunError, match="No marker can close"):
            model.generate("Hi", thinking_budget=9)


@pytest.mark.parametrize(
    ("levels", "settings", "expected"),
    [
        ("", {"reasoning_effort": "none"}, 0),
        ("", {"reasoning_effort": "none", "thinking": True}, 269),
        ("", {"reasoning_effort": "minimal"}, 256),
        ("", {"reasoning_effort": "minimal", "thinking_budget": 260}, 260),
        ("", {"reasoning_effort": "high"}, 269),
        ("{{ reasoning_effort }}", {"reasoning_effort": "minimal"}, 269),
    ],
)
def test_an_effort_is_a_budget_where_the_template_has_no_levels(tmp_path, levels, settings, expected):
    with load(tmp_path, chat_template=levels + tiny.TEMPLATE) as model:
        endless = {"logit_bias": {ids(model, "a")[0]: 100}, "max_tokens": 269, **OPENED}
        assert model.generate("Hi", **endless, **settings).stats.reasoning_tokens == expected
