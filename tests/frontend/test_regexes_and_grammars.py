import re

import pytest
from support import encoder_decoders, harmony, scripted, tiny
from support.scripted import ANSWER, THOUGHT, WEATHER, added_up

import forerun
from forerun import ForerunError

SUM = r"\d{1,3}(\+\d{1,3}){1,2}\n"
SUMS = [
    {"regex": f"^{SUM}$"},
    {"grammar": 'start: N ("+" N)~1..2 "\\n"  // <b>, stop=\nN: /[0-9]{1,3}/'},
    {"grammar": '# A sum.\nroot ::= n ("+" n){1,2} "\\n"\nn ::= [0-9]{1,3}'},
]


@pytest.fixture(scope="module")
def babbler(tmp_path_factory):
    folder = tiny.save(tmp_path_factory.mktemp("ending"), eos_token_id=tiny.END, max_position_embeddings=999)
    with forerun.load(folder, draft="quantized", threads=1) as model:
        yield model


@pytest.fixture(scope="module", params=[(), ("<think>", "</think>")])
def thinker(request, tmp_path_factory):
    folder = scripted.save(tmp_path_factory.mktemp("thinker"), (*THOUGHT, *ANSWER), special=request.param)
    with forerun.load(folder, draft="quantized") as model:
        yield model


@pytest.mark.parametrize("constraint", SUMS)
@pytest.mark.parametrize("raw", [False, True])
def test_the_whole_text_matches_with_and_without_speculation(babbler, constraint, raw):
    for seed in range(4):
        settings = {"raw": raw, "seed": seed, "temperature": 1, "logprobs": True, **constraint}
        reply = babbler.generate("Hi", draft_tokens=3, **settings)
        assert re.fullmatch(SUM, reply.text)
        assert tiny.exact(reply) == tiny.exact(babbler.generate("Hi", speculate=False, **settings))


@pytest.mark.parametrize(
    "text", [" a/b \n", "<think>a</think> ", '<tool_call>{"name": "weather"}</tool_call>']
)
def test_no_whitespace_or_markup_is_taken_out_of_the_answer(babbler, text):
    assert babbler.generate("Hi", regex=re.escape(text), tools=[WEATHER], tool_choice="none").text == text


def test_forced_tokens_are_drafted(babbler):
    stats = babbler.generate("Hi", regex="The answer is [ab], and that is all there is to say").stats
    assert stats.accepted > 0


def test_a_regex_that_allows_everything_changes_nothing(thinker):
    free, bound = thinker.generate("Hi"), thinker.generate("Hi", regex="(?s).*")
    assert (bound.token_ids, bound.reasoning, bound.text.lstrip()) == (
        free.token_ids,
        free.reasoning,
        free.text,
    )


@pytest.mark.parametrize("pattern", [r"[^\n]{3}", r"\d\d \n"])
@pytest.mark.parametrize(
    ("settings", "reasoning"),
    [
        ({}, "The user asks about the sky."),
        ({"draft_tokens": 6}, "The user asks about the sky."),
        ({"chat_template_kwargs": {"opening": "<think>"}}, "The user asks about the sky."),
        ({"thinking_budget": 1}, "The user asks"),
        ({"thinking": False}, ""),
    ],
)
def test_the_thinking_is_free_and_the_answer_is_not(thinker, pattern, settings, reasoning):
    stream = thinker.stream("Hi", regex=pattern, **settings)
    assert added_up(list(stream)) == (reasoning, stream.reply.text, [])
    assert re.fullmatch(pattern, stream.reply.text)


def test_a_stop_string_cuts_only_the_answer(thinker):
    reply = thinker.generate("Hi", regex="a sky. b", stop="sky")
    assert (reply.reasoning, reply.text, reply.stop_string) == ("The user asks about the sky.", "a ", "sky")
    reply = thinker.generate("Hi", regex="a sky. b", stop="sky!", stop_when=lambda it: len(it.token_ids) == 9)
    assert reply.text == "a sky", "what a stop string held back is part of the text"


@pytest.mark.parametrize("constraint", [{"regex": "yes|no"}, {"choices": ["yes", "no"]}])
@pytest.mark.parametrize("settings", [{"thinking": False}, {"thinking_budget": 3}])
def test_harmony_answers_on_its_final_channel(tmp_path, constraint, settings):
    with forerun.load(harmony.save(tmp_path), draft="lookup") as model:
        for seed in range(4):
            reply = model.generate("Hi", temperature=3, seed=seed, **constraint, **settings)
            said = model._frontend.tokenizer.decode(reply.token_ids, skip_special_tokens=False)
            assert reply.text in ("yes", "no")
            assert re.search(rf"<\|channel\|>final<\|message\|> ?{reply.text}", said)


def test_a_space_that_starts_every_reply_is_no_part_of_the_text(tmp_path):
    template = "{% for m in messages %}{{ m.content + ':' if loop.first else ' ' + m.content }}{% endfor %}"
    with forerun.load(scripted.save(tmp_path, [" yes"], chat_template=template)) as model:
        reply = model.generate("Hi", regex="yes|no")
        assert (reply.text, reply.token_ids[:1]) == ("yes", model.tokenize(" yes", raw=True))


@pytest.mark.parametrize("form", encoder_decoders.FORMS)
def test_an_encoder_decoders_text_matches(form):
    with forerun.load(encoder_decoders.saved(form), draft="lookup") as model:
        assert re.fullmatch("[a-d]{2} z", model.generate("abc", regex="[a-d]{2} z").text)


def chained(links, body, sign):
    rules = [f"r{index}{sign} {body.format(f'r{index + 1}')}" for index in range(links)]
    return "\n".join([f"{'start' if sign == ':' else 'root'}{sign} r0", *rules, f'r{links}{sign} "a"'])


def test_the_longest_chain_of_rules_fits_the_stack(babbler):
    assert babbler.generate("Hi", grammar=chained(1497, "{}", ":")).text == "a"


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"regex": ""}, "not empty"),
        ({"regex": re.compile("a")}, "must be a string"),
        ({"regex": "a" * 64_001}, "64,000 bytes"),
        ({"regex": "(?:a)?" * 4001}, "The regex has 4001 optional parts in a row"),
        ({"grammar": "root ::= " + "b " * 4001 + '\nb ::= "a"?'}, "The grammar has 4001 optional"),
        ({"schema": {"items": {"pattern": "a?" * 4001}}}, "schema has 4001 optional"),
        ({"schema": {"patternProperties": {"a?" * 4001: {}}}}, "schema has 4001 optional"),
        ({"grammar": "start: A\nA: /&/" + " & /a/" * 101}, "101 uses of &"),
        ({"regex": "a\\"}, "lone backslash"),
        ({"grammar": chained(3000, "{}", "::=")}, "rules and levels"),
        ({"grammar": chained(100, "(" * 20 + "{}" + ")" * 20, ":")}, "rules and levels"),
        ({"grammar": "start: %json {}"}, "does not support %json"),
        ({"regex": "(a"}, "The regex cannot be enforced.*unclosed group"),
        ({"regex": "é|" * 300 + "(?=a)a"}, r'look-around.* at "\(\?=a\)a"'),
        ({"schema": {"pattern": "a|" * 300 + "(b"}}, r'unclosed group, in the regex at "\(b"'),
        ({"regex": "(?=a)a"}, "The regex cannot be enforced.*look-around"),
        ({"regex": r"(a)\1"}, "The regex cannot be enforced.*backreferences"),
        ({"regex": "a", "ignore_eos": True}, "regex cannot be combined with ignore_eos"),
        ({"regex": "a", "grammar": "b"}, "grammar cannot be combined with regex"),
        ({"grammar": 'start: "a"', "tools": [WEATHER]}, "grammar cannot be combined with tools"),
        ({"grammar": "start: other"}, "The grammar cannot be enforced.*other"),
        ({"grammar": "gone.gbnf"}, "The grammar cannot be enforced"),
        ({"grammar": "start: a\na[lazy, max_tokens=3]: /.*/"}, "does not support max_tokens="),
        ({"grammar": "start: <[70]>"}, "does not support <"),
        ({"grammar": "root ::= other"}, "no rule 'other'"),
        ({"grammar": 'main ::= "a"'}, "no rule 'root'"),
        ({"grammar": 'root ::= a\na ::= "b'}, "line 2 cannot be read"),
        ({"grammar": "root ::= <think>"}, "in quotes"),
        ({"grammar": r'root ::= "\ud800"'}, "no character"),
        ({"grammar": 'root ::= ("a"'}, "The grammar cannot be enforced"),
    ],
)
def test_what_cannot_be_enforced_is_refused(babbler, settings, cause):
    with pytest.raises(ForerunError, match=cause):
        babbler.generate("Hi", **settings)
