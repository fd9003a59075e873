"""A request's fields, in the spellings of OpenAI, vLLM and llama.cpp."""

import json

import pytest
from support import tiny
from support.server import serving

from forerun.protocols.routes import CHAT, COMPLETIONS
from forerun.settings.call import Settings
from forerun.settings.fields import FIELDS

HELLO = [{"role": "user", "content": "Hello"}]
SAMPLED = {"temperature": 1, "seed": 5, "max_tokens": 12}
SCHEMA = {
    "type": "object",
    "properties": {"ok": {"const": 7}},
    "required": ["ok"],
    "additionalProperties": False,
}
both_routes = pytest.mark.parametrize("route", [CHAT, COMPLETIONS])


def post(server, route, **fields):
    return server.http.post(
        route, json=({"messages": HELLO} if route == CHAT else {"prompt": "Hello"}) | fields
    )


def choices(server, route, **fields):
    answer = post(server, route, **fields)
    assert answer.status_code == 200, answer.text
    return [
        (each["message"]["content"] if route == CHAT else each["text"], each["finish_reason"])
        for each in answer.json()["choices"]
    ]


@pytest.fixture(scope="module")
def ending(tmp_path_factory):
    """Its model has an end token, and the server has defaults."""
    folder = tiny.save(tmp_path_factory.mktemp("ending"), generation={"eos_token_id": tiny.END})
    flags = ("--max-tokens", 5, "--seed", 1, "--chat-template-kwargs", '{"opening": "So"}')
    with serving(folder, *flags) as server:
        yield server


@both_routes
@pytest.mark.parametrize(
    ("fields", "settings"),
    [
        ({"typical_p": 0.3}, None),
        ({"typ_p": 0.3}, {"typical_p": 0.3}),
        ({"stop_token_ids": list(range(0, 256, 3))}, None),
        (
            {"logit_bias": {"256": 100}, "skip_special_tokens": False},
            {"logit_bias": {256: 100}, "skip_special_tokens": False},
        ),
        ({"no_repeat_ngram_size": 1}, None),
        ({"bad_words_ids": [[token] for token in range(128)]}, None),
        ({"bad_words": [*map(chr, range(33, 127))]}, None),
        ({"temperature": 0, "num_beams": 3}, None),
        ({"rule": "rejection", "lenience": 1, "draft_tokens": 0}, None),
        ({"repeat_penalty": 5, "repeat_last_n": -1}, {"repetition_penalty": 5}),
        ({"max_tokens": None, "n_predict": 3}, {"max_tokens": 3}),
        ({"max_tokens": None, "max_new_tokens": 3}, {"max_tokens": 3}),
        ({"max_completion_tokens": 3}, {"max_tokens": 3}),
        ({"seed": None, "random_seed": 6}, {"seed": 6}),
        ({"do_sample": False}, {"temperature": 0}),
        ({"guided_choice": ["ab", "cd"], "grammar": ""}, {"choices": ["ab", "cd"]}),
        ({"structured_outputs": {"choice": ["ab", "cd"]}}, {"choices": ["ab", "cd"]}),
        ({"guided_regex": "[a-z]+"}, {"regex": "[a-z]+"}),
        (
            {"structured_outputs": {"regex": "[a-z]+"}, "response_format": {"type": "text"}},
            {"regex": "[a-z]+"},
        ),
        ({"grammar": "root ::= [a-z]+", "grammar_lazy": False}, {"regex": "[a-z]+"}),
        ({"guided_grammar": "start: /[a-z]+/"}, {"regex": "[a-z]+"}),
        ({"structured_outputs": {"grammar": "root ::= [a-z]+"}}, {"regex": "[a-z]+"}),
        ({"logit_bias": [[70, 3], [71, 6], [70, 3.5]]}, {"logit_bias": {70: 6.5, 71: 6}}),
        ({"logit_bias": [[70, 50], [71, 40], [70, False]]}, {"logit_bias": {71: 100}}),
        ({"logit_bias": {"70": 100}, "stop_strings": ["gg"]}, {"logit_bias": {70: 100}, "stop": "gg"}),
    ],
    ids=lambda value: " ".join(value or ()),
)
def test_a_field_gives_the_reply_of_the_librarys_setting(server, library, route, fields, settings):
    reply = library.generate("Hello", raw=route != CHAT, **SAMPLED | (settings or fields))
    assert choices(server, route, **SAMPLED | fields) == [(reply.text, reply.finish_reason)]
    assert reply.text != library.generate("Hello", raw=route != CHAT, **SAMPLED).text


@both_routes
@pytest.mark.parametrize("name", ["min_tokens", "min_new_tokens"])
def test_a_reply_does_not_end_before_its_least_length(ending, route, name):
    eager = {"logit_bias": {tiny.END: 100}, "max_tokens": 20}
    lengths = [
        post(ending, route, **eager, **{name: least}).json()["usage"]["completion_tokens"] for least in (0, 7)
    ]
    assert lengths == [1, 8]


@both_routes
@pytest.mark.parametrize(
    "fields",
    [
        {"schema": SCHEMA},
        {"json_schema": SCHEMA},
        {"guided_json": SCHEMA},
        {"guided_json": json.dumps(SCHEMA), "response_format": {"type": "json_object"}},
        {"guided_json": SCHEMA, "response_format": {"type": "text"}},
        {"structured_outputs": {"json": SCHEMA, "regex": None, "disable_any_whitespace": False}},
        {"response_format": {"type": "json_object", "schema": SCHEMA}},
        {"response_format": {"type": "json_object", "json_schema": {"schema": SCHEMA}}},
        {"response_format": {"type": "json_schema", "name": "a", "strict": True, "schema": SCHEMA}},
        {"response_format": {"type": "json_schema", "json_schema": SCHEMA}},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}, "schema": SCHEMA},
    ],
)
def test_a_schema_is_enforced_in_any_spelling(ending, route, fields):
    [(text, reason)] = choices(ending, route, max_tokens=200, **fields)
    assert (json.loads(text), reason) == ({"ok": 7}, "stop")


@both_routes
def test_an_empty_schema_leaves_json_object_an_object(ending, route):
    wanted = {"type": "json_object", "schema": {}}
    [(text, _)] = choices(ending, route, response_format=wanted, logit_bias={1: 100})  # a quote
    assert text.lstrip().startswith("{")


@both_routes
def test_a_seed_of_minus_one_is_random_even_beside_the_servers_own(ending, route):
    replies = {
        name: {choices(ending, route, temperature=5, seed=seed)[0] for _ in range(4)}
        for name, seed in {"unset": None, "random": -1}.items()
    }
    assert len(replies["unset"]) == 1 < len(replies["random"])


@both_routes
@pytest.mark.parametrize("fields", [{"max_tokens": -1}, {"n_predict": -1}, {"n_predict": -2}])
def test_a_negative_length_runs_to_the_contexts_end(ending, route, fields):
    assert post(ending, route, ignore_eos=True, **fields).json()["usage"]["total_tokens"] == 400


@both_routes
@pytest.mark.parametrize("name", ["n_cmpl", "num_return_sequences"])
def test_the_count_of_choices_has_other_names(server, route, name):
    assert choices(server, route, **SAMPLED, **{name: 3}) == choices(server, route, **SAMPLED, n=3, best_of=3)


def test_a_requests_template_variables_join_the_servers(ending):
    def length(**fields):
        return post(ending, CHAT, **fields).json()["usage"]["prompt_tokens"]

    whole = len("<user>Hello\n<assistant>So")
    assert length(chat_template_kwargs={"other": 1}) == whole
    assert length(chat_template_kwargs={"opening": "Well"}) == whole + 2


@both_routes
def test_each_refused_field_is_named_and_passes_when_it_asks_for_nothing(server, route):
    usual = choices(server, route, **SAMPLED)
    place = "chat" if route == CHAT else "completions"
    for name, field in FIELDS.items():
        if place in field.places:
            continue
        beside = {"repetition_penalty": 1.5, "grammar": 'root ::= "a"'}  # without which two fields pass
        answer = post(server, route, **SAMPLED, **beside, **{name: 37})
        assert (answer.status_code, name in answer.json()["error"]["message"]) == (400, True), name
        for off in (None, *field.off[:1]):
            assert choices(server, route, **SAMPLED, **{name: off}) == usual, name


@both_routes
def test_metadata_and_what_holds_anyway_change_nothing(server, route):
    fields = {name: 37 for name, field in FIELDS.items() if field.verdict == "metadata"}
    anyway = {"repeat_last_n": 64, "add_special_tokens": route != CHAT, "raw": route != CHAT, "trace": "a"}
    assert choices(server, route, **SAMPLED, **fields, **anyway) == choices(server, route, **SAMPLED)


def test_the_request_of_llama_cpps_web_page_is_answered(server):
    always = {"reasoning_format": "auto", "reasoning_control": True, "timings_per_token": True}
    assert choices(server, CHAT, **SAMPLED, **always) == choices(server, CHAT, **SAMPLED)


def test_a_null_is_no_misspelling(server):
    assert choices(server, CHAT, **SAMPLED, tool=None) == choices(server, CHAT, **SAMPLED)


def test_no_setting_of_the_library_is_unknown_to_the_server():
    """But for `trace`, which changes no token, and whose name gateways use for their metadata."""
    assert Settings.__annotations__.keys() - FIELDS.keys() == {"trace"}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"maxTokens": 3}, "did you mean max_tokens"),
        ({"temprature": 3}, "did you mean temperature"),
        ({"max_tokens": 3, "n_predict": 4}, "max_tokens and n_predict mean the same"),
        ({"n": 2, "n_cmpl": 3}, "n and n_cmpl differ"),
        ({"n_predict": "many"}, "n_predict is 'many'"),
        ({"reasoning": {"effort": "low"}, "reasoning_effort": "high"}, "reasoning.effort"),
        ({"reasoning": {"max_tokens": -2}}, "reasoning.max_tokens"),
        ({"thinking": {"type": "enabled", "budget_tokens": "9"}}, "thinking.budget_tokens"),
        ({"thinking": {"type": "enabled", "budget": 9}}, "and budget_tokens"),
        ({"thinking_budget": 8, "thinking_token_budget": 9}, "mean the same"),
        ({"do_sample": True}, "do_sample needs a temperature"),
        ({"logit_bias": [["Hello", 1]]}, "logit_bias"),
        ({"logit_bias": [[70]]}, "logit_bias"),
        ({"logit_bias": [[70, 1.5], [70, 10**400]]}, "logit_bias"),
        ({"num_beams": 3, "num_return_sequences": 3}, "only its best reply"),
        ({"logit_bias": [[token, False] for token in range(259)]}, "ban every token"),
        ({"prediction": {"content": 5}}, "prediction"),
        ({"prompt_logprobs": 0}, "prompt_logprobs"),
        ({"web_search_options": {}}, "web_search_options"),
        ({"reasoning_budget_message": "Done."}, "reasoning_budget_message"),
        ({"add_special_tokens": True}, "add_special_tokens"),
        ({"audio": "a.wav"}, "audio"),
        ({"structured_outputs": {"structural_tag": "a"}}, "structured_outputs.structural_tag"),
        ({"guided_json": "{"}, "guided_json"),
        ({"guided_choice": "a"}, "guided_choice"),
        ({"guided_regex": "a", "structured_outputs": {"regex": "b"}}, "differ"),
        ({"grammar": 'root ::= "a"', "json_schema": SCHEMA}, "grammar cannot be combined with schema"),
        ({"grammar": 'root ::= "a"', "grammar_lazy": True}, "grammar_lazy"),
        ({"guided_json": SCHEMA, "schema": {"type": "array"}}, "different schemas"),
        ({"response_format": {"type": "text", "schema": SCHEMA}}, "no field 'schema'"),
        ({"response_format": {"type": "json_object", "value": SCHEMA}}, "no field 'value'"),
        ({"response_format": {"type": "json_object"}, "ignore_eos": True}, "ignore_eos"),
        ({f"field{i}": 1 for i in range(512)}, "over 512 fields"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_what_cannot_be_honoured_gets_a_400_that_names_it(ending, fields, cause):
    answer = post(ending, CHAT, **fields)
    assert (answer.status_code, cause in answer.json()["error"]["message"]) == (400, True), answer.text
