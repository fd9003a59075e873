import json
from concurrent.futures import ThreadPoolExecutor
from functools import reduce
from typing import Literal

import jsonschema
import numpy as np
import pydantic
import pytest
from support import scripted, tiny
from support.requests import request_of
from support.scripted import ANSWER, CALL, THOUGHT, WEATHER, added_up

import forerun
from forerun import ForerunError


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def tool(name, **function):
    return {"type": "function", "function": {"name": name, **function}}


PERSON = record(
    name={"type": "string", "maxLength": 12},
    age={"type": "integer", "minimum": 0, "maximum": 120},
    pets={"type": "array", "items": {"enum": ["cat", "dog"]}, "maxItems": 3},
)
TOOLS = [tool("enrol", parameters=PERSON), tool("wait")]
WAIT = tool("wait")
REASONING, TEXT = "The user asks about the sky.", "Let me look it up."


@pytest.fixture(scope="module", params=[(), ("<think>", "</think>", "<tool_call>", "</tool_call>")])
def speaker(request, tmp_path_factory):
    with forerun.load(scripted.save(tmp_path_factory.mktemp("speaker"), special=request.param)) as model:
        yield model


@pytest.fixture(scope="module")
def ending(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("ending"), eos_token_id=tiny.END, max_position_embeddings=2000)


@pytest.fixture(scope="module")
def babbler(ending):
    with forerun.load(ending, draft="quantized", threads=1) as model:
        yield model


def streamed(model, prompt="Hi", **settings):
    stream = model.stream(prompt, **settings)
    pieces = list(stream)
    assert added_up(pieces) == added_up([], stream.reply)
    assert len(pieces) == len(stream.reply.token_ids)
    return stream.reply


def functions(reply):
    return [
        (call["function"]["name"], json.loads(call["function"]["arguments"])) for call in reply.tool_calls
    ]


def test_thinking_the_answer_and_a_call_come_apart(speaker):
    reply = streamed(speaker, tools=[WEATHER])
    assert (reply.reasoning, reply.text, reply.finish_reason) == (REASONING, TEXT, "tool_calls")
    assert functions(reply) == [("weather", {"city": "Paris"})]
    fragments = [piece.tool_calls for piece in speaker.stream("Hi", tools=[WEATHER]) if piece.tool_calls]
    assert len(fragments) == 3


def test_the_seed_decides_the_ids(speaker):
    ids = [speaker.generate("Hi", tools=[WEATHER], seed=seed).tool_calls[0]["id"] for seed in (1, 1, 2)]
    assert ids[0] == ids[1] != ids[2]


def test_the_prompt_may_have_opened_the_thinking(speaker):
    reply = streamed(speaker, chat_template_kwargs={"opening": "<think>"}, max_tokens=5)
    assert (reply.reasoning, reply.text, reply.finish_reason) == (REASONING, TEXT, "length")


LATER = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes?"}]


def test_none_shows_a_first_turn_no_tools(speaker):
    reply = streamed(speaker, tools=[WEATHER], tool_choice="none")
    assert (reply.tool_calls, reply.stats.prompt_tokens) == ([], len(speaker.tokenize("Hi")))


@pytest.mark.parametrize("content", ["None", [{"type": "text", "text": "Parts"}]], ids=["text", "parts"])
def test_none_later_bans_calls_says_so_and_keeps_the_cache(speaker, content):
    messages = [*LATER, {"role": "user", "content": content}]
    called = speaker.generate(messages, tools=[WEATHER])
    reply = streamed(speaker, messages, tools=[WEATHER], tool_choice="none", max_tokens=20)
    assert reply.stats.cached_tokens >= called.stats.prompt_tokens - len("<assistant>")
    assert reply.stats.prompt_tokens > called.stats.prompt_tokens + 50
    before = len(THOUGHT + ANSWER)
    assert reply.token_ids[:before] == called.token_ids[:before]
    assert called.token_ids[before] not in reply.token_ids
    assert reply.tool_calls == []


@pytest.mark.parametrize(
    ("marks", "script"),
    [
        ("", ["<tool_", "call>"]),
        ("[TOOL_CALLS]", ["[TOOL_CALLS]"]),
        ("[TOOL_CALLS] [ARGS]", ["[TOOL_CALLS]"]),
        ("<tool_call> <function= <parameter=", ["<tool_call>"]),
        ("<|tool_call>", ["<|tool_call>"]),
        ('ipython "parameters"', ["<|python_tag|>"]),
        ('ipython "parameters"', ['{"', 'name": "weather"']),
    ],
)
def test_none_stops_the_opening_of_a_call_in_each_format(tmp_path, marks, script):
    template = f"{{% set marks = '{marks}' %}}{tiny.TEMPLATE}"
    with forerun.load(scripted.save(tmp_path, script, chat_template=template)) as model:
        free = model.generate("Hi", tool_choice="none", max_tokens=len(script))
        assert free.text == "".join(script)
        banned = model.generate([*LATER, LATER[0]], tools=[WEATHER], tool_choice="none", max_tokens=1)
        assert banned.token_ids[0] != free.token_ids[0]


@pytest.mark.parametrize("thinks", [False, True])
def test_none_bans_a_first_token_that_a_call_shares_only_with_thinking_that_cannot_come(tmp_path, thinks):
    template = f"{{% set marks = '{'<think>' * thinks}' %}}{tiny.TEMPLATE}"
    with forerun.load(scripted.save(tmp_path, ["So"], chat_template=template)) as model:
        settings = {"tools": [WEATHER], "tool_choice": "none", "logit_bias": {ord("<") - ord("!"): 100}}
        assert model.generate([*LATER, LATER[0]], max_tokens=1, **settings).text == ("<" if thinks else "So")
        assert model.generate("Hi", max_tokens=1, **settings).text == "<"


def test_a_raw_prompt_is_not_parsed(tmp_path):
    with forerun.load(scripted.save(tmp_path)) as model:
        for reply in (streamed(model, raw=True), streamed(model, model.tokenize("Hi"))):
            assert (reply.text, reply.reasoning) == ("".join([*THOUGHT, *ANSWER, *CALL]), "")


@pytest.mark.parametrize("special", [(), ("<think>", "</think>", "<tool_call>")])
@pytest.mark.parametrize("opening", ["", "<think>"])
def test_a_grammar_starts_after_the_thinking(tmp_path, special, opening):
    settings = {"chat_template_kwargs": {"opening": opening}, "max_tokens": 200}
    with forerun.load(scripted.save(tmp_path, [*THOUGHT, *CALL], special=special)) as model:
        for more in ({"tool_choice": "required"}, {"schema": PERSON}):
            reply = streamed(model, tools=[WEATHER], **more, **settings)
            assert (reply.reasoning, functions(reply)) == (REASONING, [("weather", {"city": "Paris"})])
        reply = streamed(model, schema={"const": [7]}, **settings)
        assert (reply.reasoning, reply.text, reply.finish_reason) == (REASONING, "[7]", "stop")


def test_thinking_sets_the_templates_switch(tmp_path):
    template = "{{ messages[0].content }}{{ enable_thinking }}"
    with forerun.load(scripted.save(tmp_path, chat_template=template)) as model:
        assert model.tokenize("Hi", thinking=False) == model.tokenize("HiFalse", raw=True)
        assert streamed(model, schema={"const": 7}, thinking=False).reasoning == ""


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize(
    "wanted", [{"schema": PERSON}, {"tools": TOOLS, "tool_choice": tool("enrol")}], ids=["schema", "tool"]
)
def test_draft_tokens_change_nothing_under_a_grammar(babbler, wanted, temperature):
    settings = {"temperature": temperature, "seed": 3, "logprobs": True, "repetition_penalty": 1.2, **wanted}
    plain = streamed(babbler, speculate=False, **settings)
    jsonschema.validate(functions(plain)[0][1] if "tools" in wanted else json.loads(plain.text), PERSON)
    for guessing in ({"draft_tokens": 4}, {}):
        reply = streamed(babbler, **guessing, **settings)
        assert (tiny.exact(reply), reply.tool_calls) == (tiny.exact(plain), plain.tool_calls)
        assert reply.stats.accepted > 0 or not guessing


@pytest.mark.parametrize("temperature", [0, 1])
def test_forced_tokens_are_accepted(ending, temperature):
    settings = {"schema": PERSON, "temperature": temperature, "seed": 3, "logprobs": True}
    with forerun.load(ending, draft=lambda ids: guess(ids)) as model:
        sampler = request_of(model._frontend, "Hi", settings).sampler

        def guess(ids):
            token = sampler.forced(ids)
            return [] if token is None else [token, *guess([*ids, token])]

        reply = model.generate("Hi", draft_tokens=16, **settings)
        assert tiny.exact(reply) == tiny.exact(model.generate("Hi", speculate=False, **settings))
        assert reply.stats.drafted == reply.stats.accepted > 15


def test_a_drafter_loses_the_candidates_that_the_grammar_forbids(babbler):
    sampler = request_of(babbler._frontend, "Hi", {"schema": PERSON}).sampler
    ids = np.array(babbler.tokenize("{a", raw=True), np.int32)
    assert sampler.imitate(ids, np.ones(2, np.float32), babbler.tokenize("Hi")).tolist() == [1, -np.inf]


@pytest.mark.parametrize("guessing", [{}, {"prediction": 'no {"name": 5, "age": "old"}}}}'}])
def test_the_papers_rule_keeps_to_the_schema(babbler, guessing):
    replies = babbler.generate_many(
        list("abcdef"), schema=PERSON, rule="rejection", temperature=1, seed=1, **guessing
    )
    for reply in replies:
        jsonschema.validate(json.loads(reply.text), PERSON)
    assert sum(reply.stats.accepted for reply in replies) > 0


def test_required_calls_fit_their_tools(babbler):
    settings = {"tools": TOOLS, "tool_choice": "required", "temperature": 2, "seed": 1}
    settings["logit_bias"] = {tiny.END: 1}
    calls = [functions(reply) for reply in babbler.generate_many(list("abcdefgh"), **settings)]
    assert min(map(len, calls)) == 1 < max(map(len, calls))
    assert {name for each in calls for name, _ in each} == {"enrol", "wait"}
    for name, arguments in (call for each in calls for call in each):
        jsonschema.validate(arguments, PERSON if name == "enrol" else {"const": {}})
    for reply in babbler.generate_many(list("abcdefgh"), parallel_tool_calls=False, **settings):
        assert (len(reply.tool_calls), reply.finish_reason) == (1, "tool_calls")


@pytest.mark.parametrize(
    "calls",
    [
        {"open": "[do]", "close": "[/do]", "transform": {"function": "{content}"}},
        {
            "open_pattern": r"\s*\[to (?P<name>\w+)\]",
            "close": "<end>",
            "transform": {"name": "{name}", "arguments": "{content}"},
        },
        {
            "open_pattern": r"\[do\](?P<name>.+?)#(?P<id>.+?):",
            "close_pattern": r"(?=\[do\])|<end>",
            "transform": {"name": "{name}", "arguments": "{content}"},
        },
        {"open": "[do]", "transform_each": True, "transform": {"name": "{tool}", "arguments": "{with}"}},
    ],
)
def test_a_call_is_enforced_in_the_checkpoints_own_format(tmp_path, calls):
    fields = {"thinking": {"open": "[mull]", "close": "[/mull]"}, "tool_calls": {"content": "json", **calls}}
    template = {"start_anchor": "<assistant>", "fields": fields | {"content": {"open": "[say]"}}}
    script = ["[mull]", "Hm.", "[/mull]"]
    with forerun.load(
        scripted.save(tmp_path, script, special=script[::2], response_template=template)
    ) as model:
        reply = streamed(model, tools=TOOLS, tool_choice=WAIT)
        assert (reply.reasoning, reply.text, functions(reply)) == ("Hm.", "", [("wait", {})])
        assert streamed(model, schema={"const": [7]}).text == "[7]"


def test_a_format_that_cannot_be_enforced_is_refused(tmp_path):
    template = {"start_anchor": "<assistant>", "fields": {"tool_calls": {"open": "!", "content": "kv-lines"}}}
    model = forerun.load(scripted.save(tmp_path, response_template=template))
    with model, pytest.raises(ForerunError, match="cannot be enforced"):
        model.generate("Hi", tools=TOOLS, tool_choice="required")


def test_a_model_with_no_end_token_stops_with_its_grammar(target):
    class Pet(pydantic.BaseModel):
        kind: Literal["cat", "dog"]
        tame: bool

    with forerun.load(target) as model, ThreadPoolExecutor(4) as pool:
        for reply in pool.map(lambda raw: model.generate("Hi", schema=Pet, raw=raw), [False, True] * 2):
            assert (Pet.model_validate_json(reply.text).kind in ("cat", "dog"), reply.finish_reason) == (
                True,
                "stop",
            )


@pytest.mark.parametrize("schema", [PERSON, {"const": "a{b"}])
def test_a_vocabulary_that_cannot_spell_the_schema_is_an_error_and_not_free_text(tmp_path, schema):
    path = tiny.save(tmp_path, eos_token_id=tiny.END) / "tokenizer.json"
    description = json.loads(path.read_text())
    description["model"]["vocab"]["ab"] = description["model"]["vocab"].pop("{")
    path.write_text(json.dumps(description))
    with forerun.load(tmp_path) as model, pytest.raises(ForerunError, match="no token"):
        model.generate("Hi", schema=schema, max_tokens=20)


def nested(levels, innermost=()):
    return reduce(lambda inner, _: {"items": inner}, range(levels), dict(innermost))


def chained(links, levels):
    parts = {str(i): nested(levels, {"$ref": f"#/$defs/{i + 1}"}) for i in range(links)}
    return {"$defs": parts | {str(links): {}}, "$ref": "#/$defs/0"}


UNIQUE = record(a={"type": "array", "uniqueItems": True})


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"schema": "object"}, "JSON Schema object"),
        ({"schema": {"const": {1}}}, "not JSON"),
        ({"schema": {"const": "\ud800"}}, "not JSON"),
        ({"schema": {"title": "a" * 256_000}}, "limit is 256000"),
        ({"schema": nested(64)}, "deeper than 64"),
        ({"schema": nested(5000)}, "deeper than 64"),
        ({"schema": chained(50, 55)}, "above its different"),
        ({"schema": chained(5000, 0)}, "keys in one object"),
        ({"schema": {"required": list(map(str, range(30_000)))}}, "keys in one object"),
        (
            {"schema": {"allOf": [{"required": [f"{i}.{j}" for i in range(999)]} for j in range(25)]}},
            "names under",
        ),
        ({"schema": {"allOf": [{"pattern": f"a{i}"} for i in range(32)]}}, "32 different patterns"),
        ({"schema": {"patternProperties": {f"^{i}$": {} for i in range(1000)}}}, "1000 patternProperties"),
        ({"schema": UNIQUE}, "uniqueItems"),
        ({"schema": {"type": "text"}}, "text"),
        ({"schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "minimum"),
        ({"schema": {"$ref": "#/$defs/gone"}}, "gone"),
        ({"schema": {"$ref": "#"}}, "endless"),
        ({"schema": {"type": "string", "pattern": "("}}, "regex"),
        ({"schema": {}, "num_beams": 2}, "Beam search.*schema"),
        ({"tools": TOOLS, "num_beams": 2}, "Beam search.*tools"),
        ({"tools": WEATHER}, "list of tools"),
        ({"tools": [WAIT, {"name": "f"}]}, r"tools\[1\]"),
        ({"tools": [tool("f", parameters=[1])]}, r"tools\[0\]"),
        ({"tools": [WAIT, WAIT]}, "Two tools are called 'wait'"),
        ({"tools": [WAIT] * 513}, "limit is 512"),
        ({"tools": TOOLS, "raw": True}, "need a chat template"),
        ({"tools": [tool("f", parameters=UNIQUE, strict=True)], "tool_choice": "required"}, "uniqueItems"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": TOOLS, "tool_choice": "wait"}, "must be 'auto'"),
        ({"tools": TOOLS, "tool_choice": tool("nap")}, "'nap'"),
        ({"thinking": "yes"}, "True or False"),
    ],
)
def test_a_bad_setting_is_refused_at_once_with_its_cause(babbler, settings, cause):
    with pytest.raises(ForerunError, match=cause) as caught:
        babbler.stream("Hi", **settings)
    assert "\n" not in str(caught.value)


def test_what_is_within_the_limits_runs(babbler):
    wide = {"type": "object", "properties": {str(i): {} for i in range(1000)}}
    for schema in (nested(63), chained(20, 55), wide):
        assert babbler.generate("Hi", schema=schema, max_tokens=8).token_ids
    loose = [tool("f", parameters=UNIQUE)]
    assert babbler.generate("Hi", tools=loose, tool_choice="required", max_tokens=60).tool_calls


@pytest.mark.real
def test_a_real_model_keeps_to_a_schema_and_calls_a_tool():
    with forerun.load("HuggingFaceTB/SmolLM2-135M-Instruct") as model:
        for temperature in (0, 0.8):
            settings = {"temperature": temperature, "seed": 1, "max_tokens": 80}
            prompt = "Ada is 36 and has a cat. Describe her in JSON."
            reply = streamed(model, prompt, schema=PERSON, **settings)
            jsonschema.validate(json.loads(reply.text), PERSON)
            assert (
                reply.token_ids
                == model.generate(prompt, schema=PERSON, speculate=False, **settings).token_ids
            )
        reply = streamed(
            model, "What is the weather in Paris?", tools=[WEATHER], tool_choice="required", max_tokens=80
        )
        assert functions(reply)[0] == ("weather", {"city": "Paris"})
