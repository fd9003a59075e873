import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.formats import FORMATS
from support.scripted import added_up

from forerun.text.chat.conversation import render
from forerun.text.parsing.model_format import response_format
from forerun.text.parsing.reply_parser import ReplyParser
from forerun.text.parsing.reply_parts import ReplyParts
from forerun.text.template.chat_template import ChatTemplate

TYPES = {"code": "string", "digits": "string", "line-count": "integer", "save": "boolean", "at": "array"}
TOOLS = {"edit.file-2": {"properties": {key: {"type": kind} for key, kind in TYPES.items()}}, "g": {}}
EDIT = {"code": '  if a<b: {"é"}],\n\n', "digits": "7", "line-count": 7, "save": True, "at": [{"x": None}]}
F, G = '{"name": "f", "arguments": {"n": 1}}', '{"name": "g", "arguments": {}}'
BARE = '{"name": "f", "parameters": {"n": 1}}'
TAGS = "<function=f>\n<parameter=n>\n1\n</parameter>\n</function>"
ONE, BOTH = [("f", {"n": 1})], [("f", {"n": 1}), ("g", {})]


def chat(name):
    return ChatTemplate({"default": FORMATS[name].template}, {})


def steps_of(name, chunks, prompt="", tools=None, **options):
    form = response_format(None, chat(name))
    tools = tools or {"f": {"properties": {"n": {"type": "integer"}}}}
    parser = ReplyParser(form, ReplyParts(tools, **options), form.opening(prompt))
    steps = [*map(parser.push, chunks), parser.push("", final=True)]
    assert added_up(steps) == added_up([], parser.parts.whole)
    return steps


def read(name, text, **options):
    """The same whether the text comes whole or letter by letter."""
    whole, by_letter = (added_up(steps_of(name, chunks, **options)) for chunks in ([text], text))
    assert whole == by_letter
    functions = (call["function"] for call in whole[2])
    return *whole[:2], [(each["name"], json.loads(each["arguments"])) for each in functions]


@pytest.mark.parametrize("name", FORMATS)
def test_what_a_template_writes_is_read_back(name):
    calls = [("edit.file-2", EDIT), ("g", {})][: 1 + FORMATS[name].several]
    said = ("Hm.", "Well.") if FORMATS[name].several else ("", "")
    message = {"role": "assistant", "reasoning": said[0], "content": said[1]}
    message["tool_calls"] = [
        {"id": f"call_{tool}", "function": {"arguments": json.dumps(arguments), "name": tool}}
        for tool, arguments in calls
    ]
    text = render(chat(name), [message], {"add_generation_prompt": False}).removeprefix("<assistant>")
    assert read(name, text, tools=TOOLS) == (*said, calls)


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("llama", f"\n{BARE}", ("", "", ONE)),
        ("llama", f"I will look.<|python_tag|>{BARE}", ("", "I will look.", ONE)),
        ("llama", f'{{"type": "function", {BARE[1:]}; {BARE}', ("", "", ONE)),
        ("llama", f"<|python_tag|>{BARE}<|python_tag|>{BARE}", ("", "", ONE)),
        ("llama", '{"name": "Tom", "age": 3}', ("", '{"name": "Tom", "age": 3}', [])),
        ("llama", f"Write {BARE}", ("", f"Write {BARE}", [])),
        ("mistral's list", f"[TOOL_CALLS][{F}, {G}]\n\nDone.", ("", "Done.", BOTH)),
        ("mistral's list", f'[TOOL_CALLS][{F}, {{"arguments": {{}}, "name": "g"}}]', ("", "", BOTH)),
        ("mistral's list", f"[TOOL_CALLS][{F}, {G}] and so on", ("", "and so on", BOTH)),
        ("mistral's list", "[TOOL_CALLS] none", ("", "[TOOL_CALLS] none", [])),
        ("mistral's names", '[TOOL_CALLS]f[ARGS]{"n": 1}[TOOL_CALLS]g[ARGS]{}', ("", "", BOTH)),
        ("phi 4", f"<|tool_call|>[{F}]<|/tool_call|><|tool_call|>[{G}]", ("", "", BOTH)),
        ("phi 4", f"<|tool_call|>{F}<|/tool_call|>", ("", "", ONE)),
        ("granite's list", f"<|tool_call|>[{F}, {G}]", ("", "", BOTH)),
        ("granite's list", f"<tool_call>[{F}]", ("", "", ONE)),
        ("olmo 3", "So.<function_calls>[f(n=1), g()]</function_calls>", ("", "So.", BOTH)),
        ("olmo 3", "<function_calls>\nf(n=1)\n\ng()", ("", "", BOTH)),
        ("olmo 3", "<function_calls>x = f(n=1)", ("", "<function_calls>x = f(n=1)", [])),
        ("qwen's tags", f"So:\n\n{TAGS}\n</tool_call>", ("", "So:", ONE)),
        ("qwen's tags", f"<tool_call>\n{TAGS}\n<function=g>\n</function>\n</tool_call>", ("", "", BOTH)),
        ("qwen's tags", TAGS.replace("</parameter>\n", ""), ("", "", ONE)),
        ("qwen's tags", f"{TAGS.replace('</parameter>', '')}\n<function=g></function>", ("", "", BOTH)),
        ("qwen's tags", f"<tool_call>{TAGS.replace('</function>', '</tool_call>')}So.", ("", "So.", ONE)),
        ("qwen's tags", TAGS.removesuffix("</function>"), ("", "", ONE)),
        ("qwen's tags", TAGS[:28], ("", TAGS[:28], [])),
        ("hermes", f"<tool_call>{F}\n{G}</tool_call>", ("", "", BOTH)),
        ("hermes", f"Use <tool_call> so: <tool_call>{F}</tool_call>", ("", "Use <tool_call> so:", ONE)),
        ("hermes", '<tool_call>{"name": "f", "n": 1}', ("", '<tool_call>{"name": "f", "n": 1}', [])),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"s": "a\nb"}}', ("", "", [("f", {"s": "a\nb"})])),
        ("gemma 4", '<|tool_call>call:f{"n": 1}<tool_call|>', ("", "", ONE)),
        ("gemma 4", "Write <|channel>thought.", ("", "Write <|channel>thought.", [])),
    ],
)
def test_a_model_may_stray_from_its_template(name, text, expected):
    assert read(name, text) == expected


@pytest.mark.parametrize(
    ("text", "reasoning", "answer"),
    [
        ("<think>a</think><response>b</response>", "a", "b"),
        ("<think>a</think>\n<response>\nb\n</response>\n", "a", "b"),
        ("<think>a</think><response>b", "a", "b"),
        ("<think>a</think><response><response>b</response>.</response>", "a", "<response>b</response>."),
        ("<think>a</think>Write <response>b</response>", "a", "Write <response>b</response>"),
        ("<response>b</response>", "", "<response>b</response>"),
    ],
)
def test_granites_tags_are_markup_only_around_the_answer_after_its_thinking(text, reasoning, answer):
    assert read("granite's list", text) == (reasoning, answer, [])


@pytest.mark.parametrize("name", FORMATS)
@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(data=st.data())
def test_no_order_of_markers_depends_on_the_chunks(name, data):
    parts = [*FORMATS[name].special, *FORMATS[name].thinking, F, BARE, TAGS, "<tool_call>", "</tool_call>"]
    parts += ["<response>", "</response>"] * (name == "granite's list")
    text = "".join(data.draw(st.lists(st.sampled_from([*parts, "call:", "f", "{}", "[", "]", ",", "\n"]))))
    assert added_up(steps_of(name, [text])) == added_up(steps_of(name, text))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("llama", BARE),
        ("mistral's list", f"[TOOL_CALLS][{G}, {F}]"),
        ("mistral's names", '[TOOL_CALLS]g[ARGS]{}[TOOL_CALLS]f[ARGS]{"n": 1}'),
    ],
)
def test_arguments_in_json_stream(name, text):
    assert added_up(steps_of(name, text[: text.index("1")])[:-1])[2][-1]["function"]["arguments"] == '{"n": '


def test_a_required_parameter_ends_the_unclosed_one_before_it():
    text = "<function=f>\n<parameter=a>\nx\n<parameter=b>\ny\n</parameter>\n</function>"
    tool = {"properties": {"a": {}, "b": {}}}
    assert read("qwen's tags", text, tools={"f": tool | {"required": ["b"]}})[2] == [
        ("f", {"a": "x", "b": "y"})
    ]
    assert read("qwen's tags", text, tools={"f": tool}) == ("", text, [])


@pytest.mark.parametrize(
    ("written", "arguments"),
    [
        ("from='a', file-path = \"b(c=1)\"", {"from": "a", "file-path": "b(c=1)"}),
        (r"""s='\d\n', t="\ud83d\ude00", u='''it's'''""", {"s": "\\d\n", "t": "😀", "u": "it's"}),
        (r"s='O'Hare', t=r'\d\n'", {"s": "O'Hare", "t": r"\d\n"}),
        ("at=(true, None, -1.5), n={'a': False}", {"at": [True, None, -1.5], "n": {"a": False}}),
        *((each, None) for each in ("1", "n=g(n=1)", "**{'n': 1}", "n=1, n=2", "n=1+m", "s='a, t='b'")),
    ],
)
def test_calls_in_python_hold_only_names_and_literals(written, arguments):
    text = f"<|tool_call_start|>[f({written})]<|tool_call_end|>"
    assert read("lfm2", text) == (("", "", [("f", arguments)]) if arguments else ("", text, []))


def test_past_calls_that_an_lfm2_template_drops_are_written_as_the_model_writes_them():
    template = ChatTemplate(
        {
            "default": "{{ 'List of tools: ' ~ tools if tools }}{% for m in messages %}"
            "{{ '<|im_start|>' + m.content }}{% endfor %}"
        },
        {},
    )
    call = {"id": "1", "function": {"name": "edit.file-2", "arguments": json.dumps(EDIT)}}
    text = render(template, [{"role": "assistant", "content": "So.", "tool_calls": [call]}], {})
    assert response_format(None, template) == response_format(None, chat("lfm2"))
    assert read("lfm2", text.removeprefix("<|im_start|>")) == ("", "So.", [("edit.file-2", EDIT)])


def test_one_call_ends_a_list():
    form = response_format(None, chat("mistral's list"))
    parser = ReplyParser(form, ReplyParts(TOOLS, one_call=True))
    assert (len(parser.push(f"[TOOL_CALLS][{F}, {G}").tool_calls), parser.finished) == (1, True)


def test_beside_a_schema_a_bare_call_is_told_from_the_answer():
    answer = '{"name": "f", "tag": "<|python_tag|>"}'
    assert read("llama", BARE, is_json=True) == ("", "", ONE)
    assert read("llama", answer, is_json=True) == ("", answer, [])


@pytest.mark.parametrize("name", FORMATS)
def test_the_prompt_may_open_or_skip_the_thinking(name):
    start, end = FORMATS[name].thinking
    assert read(name, f"a{end}b", prompt=f"so{start}") == ("a", "b", [])
    assert read(name, "\nb", prompt=f"so{start}{end}") == ("", "b", [])


DEFINITIONS = {"pet": {"type": "object"}, "size": {"enum": ["1", "2"]}, "loop": {"$ref": "#/$defs/loop"}}


@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        ({"$ref": "#/$defs/pet"}, '{"a": 1}', {"a": 1}),
        ({"$ref": "#/$defs/size"}, "1", "1"),
        ({"$ref": "#/$defs/loop"}, "a", "a"),
        ({"enum": [1, 2]}, "1", 1),
        ({"type": ["string", "null"]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "1", "1"),
        ({"type": "object", "anyOf": [{"required": ["a"]}]}, '{"a": 1}', {"a": 1}),
        ({"type": "string"}, '"a"', '"a"'),
        ({"type": "integer"}, "many", "many"),
        (True, "1", "1"),
    ],
)
def test_the_schema_gives_a_tag_its_type(schema, text, expected):
    tools = {"f": {"properties": {"n": schema}, "$defs": DEFINITIONS}}
    assert read("qwen's tags", TAGS.replace("1", text), tools=tools)[2] == [("f", {"n": expected})]


def test_mistral_gets_ids_of_nine_characters_that_still_match():
    ids = ["call_0123456789", "abcDEF123", "1"]
    calls = [{"id": each, "function": {"name": "f"}} for each in ids]
    results = [{"role": "tool", "tool_call_id": each, "content": ""} for each in ids]
    messages = [{"role": "assistant", "content": "", "tool_calls": calls}, *results]
    text = render(chat("mistral's names"), messages, {})
    written = re.findall(r"\[CALL_ID\]([^\W_]{9})\[", text)
    assert written == re.findall(r"<tool>(\w+)", text)
    assert (len(set(written)), written[1]) == (3, ids[1])
    assert f"<tool>{ids[0]}" in render(chat("hermes"), messages, {})


def test_a_response_template_wins_over_the_chat_template_except_for_calls_that_it_lacks():
    own = {"start_anchor": "bot:", "fields": {"thinking": {"open": "(", "close": ")"}}}
    form = response_format(own, chat("gemma 4"))
    assert (form.think, form.regions["calls"].close.spelled()) == ("(", "<tool_call|>")
