import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.scripted import added_up
from support.writers import NAMED

from forerun.text.parsing.model_format import response_format
from forerun.text.parsing.reply_parser import ReplyParser
from forerun.text.parsing.reply_parts import ReplyParts

quick = settings(derandomize=True, database=None, deadline=None, max_examples=300)
TOOLS = {"f": {"properties": {"n": {"type": "integer"}, "s": {"type": "string"}}}, "g": {}}
AS_CALL = {"type": "function", "function": "{content}"}


def call(arguments='{"n": 1}', name="f"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def template(**tool_calls):
    fields = {"thinking": {"open": "[mull]", "close": "[/mull]"}, "content": {"close": "[bye]"}}
    return {"start_anchor": "bot:", "fields": fields | {"tool_calls": {"repeats": True, **tool_calls}}}


def parse(text, form=None, prompt="bot:", tools=TOOLS, **options):
    """The same whether the text comes whole or letter by letter, and the steps add up to it."""
    form, results = response_format(form, None), []
    for chunks in ([text], text):
        parser = ReplyParser(form, ReplyParts(tools, **options), form.opening(prompt))
        steps = [*map(parser.push, chunks), parser.push("", final=True)]
        assert added_up(steps) == added_up([], parser.parts.whole)
        calls = [
            (each["function"]["name"], each["function"]["arguments"])
            for each in parser.parts.whole.tool_calls
        ]
        results.append((parser.parts.whole.reasoning, parser.parts.whole.text, calls))
    assert results[0] == results[1]
    return results[0]


@quick
@given(st.lists(st.sampled_from(["a", " ", "\n", "<", "<th", "<tool", ">", "</think>"])), st.booleans())
def test_text_with_no_marker_is_unchanged(parts, with_tools):
    assert parse("".join(parts), tools=TOOLS if with_tools else None) == ("", "".join(parts), [])


@quick
@given(
    st.lists(
        st.sampled_from(["a ", "\n", "<think>", "</think>", "<tool_call>", "</tool_call>", call(), '"}'])
    )
)
def test_no_order_of_markers_depends_on_the_chunks(parts):
    parse("".join(parts))


@pytest.mark.parametrize(
    ("prompt", "text", "expected"),
    [
        ("", "\n<think>\na b\n</think>\n\nc d\n", ("a b", "c d", [])),
        ("<think>\n", "a</think>b", ("a", "b", [])),
        ("<think>\n\n</think>\n\n", "b", ("", "b", [])),
        ("", "<think>cut </thi", ("cut </thi", "", [])),
        ("", "Write <think>a</think>.", ("", "Write <think>a</think>.", [])),
        ("", f"<think>{call()}</think>", (call(), "", [])),
        ("", f"a\n{call()}\n{call('{}', 'g')}\n", ("", "a", [("f", '{"n": 1}'), ("g", "{}")])),
        ("", call('{"s": "\\"}</tool_call>\\\\"}'), ("", "", [("f", '{"s": "\\"}</tool_call>\\\\"}')])),
        ("", '<tool_call>{"arguments":{"s":"é"},"name":"f"}</tool_call>', ("", "", [("f", '{"s": "é"}')])),
        ("", '<tool_call>{"name": "g"}', ("", "", [("g", "{}")])),
        ("", call()[:-12] + call(), ("", "", [("f", '{"n": 1}')] * 2)),
        ("", '<tool_call>{"name": "f", "arguments": {"n": </tool_call>b', ("", "b", [("f", '{"n": ')])),
        ("", "a <tool_call>[1]</tool_call> b", ("", "a <tool_call>[1]</tool_call> b", [])),
    ],
)
def test_the_hermes_format(prompt, text, expected):
    assert parse(text, prompt=prompt) == expected


def test_a_call_is_text_where_no_tools_were_offered():
    assert parse(call(), tools=None) == ("", call(), [])


def test_an_answer_in_json_may_quote_markers():
    text = json.dumps({"a": f"<think>{call()}"})
    assert parse(f"<think>a</think> {text}", is_json=True) == ("a", text, [])


def test_one_call_ends_the_reply():
    assert parse(call() + call(name="g") + "more", one_call=True) == ("", "", [("f", '{"n": 1}')])


OWN = {
    "json": (
        template(open="[do]", close="[/do]", content="json", transform=AS_CALL),
        '[do]{"name": "f", "arguments": {"n": 7, "s": "7"}}[/do]',
    ),
    "a list with other keys": (
        template(
            open=["[do]", "[do][it]"],
            close="[/do]",
            content="json",
            repeats=False,
            transform_each=True,
            transform={"type": "function", "function": {"name": "{tool}", "arguments": "{with}"}},
        ),
        '[do][it][{"tool": "f", "with": {"n": 7, "s": "7"}}][/do]',
    ),
    "the name in the marker": (
        template(open_pattern=r"\s*@(?P<name>\w+)\s*=", close=";", content="json", transform=NAMED),
        '@f = {"n": 7, "s": "7"};',
    ),
    "a dialect": (
        template(
            open_pattern=r"@(?P<name>\w+)",
            close=";",
            content="json",
            content_args={"unquoted_keys": True, "string_delims": [["«", "»"]]},
            transform=NAMED,
        ),
        "@f{n:7,s:«7»};",
    ),
    "tags": (
        template(
            open_pattern=r"<run (?P<name>\w+)>",
            close_pattern=r"\s*</run>",
            content="xml-inline",
            content_args={"tag_pattern": r"<(?P<key>\w+)>(?P<value>.*?)</>"},
            transform=NAMED,
        ),
        "<run f>\n<n>7</><s>7</>\n</run>",
    ),
    "lines": (
        template(open_pattern=r"@(?P<name>\w+)\n", close_pattern=r"\Z", content="kv-lines", transform=NAMED),
        "@f\nn: 7\ns: 7",
    ),
    "python": (
        template(
            open="<py>",
            close="</py>",
            content="python-call-list",
            repeats=False,
            transform_each=True,
            transform={"type": "function", "function": {"name": "{name}", "arguments": "{arguments}"}},
        ),
        "<py>[f(n=7, s='7')]</py>",
    ),
}


@pytest.mark.parametrize(("form", "written"), OWN.values(), ids=OWN)
def test_a_response_template_is_read_as_transformers_reads_it(form, written):
    prompt, text = "user: [mull] bot: [mull]\n", f"Hm. [/mull] Well.[bye] {written}"
    reasoning, answer, calls = parse(text, form, prompt)
    assert (reasoning, answer, calls) == ("Hm.", "Well.", [("f", '{"n": 7, "s": "7"}')])

    parsing = pytest.importorskip("transformers.utils.chat_parsing")
    tools = [{"name": "f", "parameters": TOOLS["f"]}]
    theirs = parsing.parse_response(text.replace("[bye] ", ""), form, prefix=prompt, tools=tools)
    assert (theirs["thinking"], theirs["content"]) == (reasoning, answer)
    assert [
        (each["function"]["name"], json.dumps(each["function"]["arguments"])) for each in theirs["tool_calls"]
    ] == calls


def test_text_outside_every_region_is_dropped():
    fields = {"thinking": {"open_pattern": "^", "close": "|"}, "content": {"open": "<a>", "close": "</a>"}}
    assert parse("hm|noise<a>yes</a>", {"start_anchor": "bot:", "fields": fields}) == ("hm", "yes", [])


@pytest.mark.parametrize(
    ("form", "cause"),
    [
        (template(open="[do]", content="yaml"), "parser 'yaml'"),
        (template(open="[do]", colour=1), "key 'colour'"),
        (template(open_pattern="("), "missing \\)"),
        (template(open=""), "'open' is empty"),
        (template(open="[do]") | {"version": 2}, "version is 2"),
        ({"fields": {}}, "no start_anchor"),
        ("text", "cannot be used"),
    ],
)
def test_a_template_that_cannot_be_followed_warns_by_name(form, cause):
    with pytest.warns(UserWarning, match=cause):
        assert parse(call(), form)[2] == [("f", '{"n": 1}')]


def test_an_unknown_field_stays_in_the_text():
    form = {"start_anchor": "bot:", "fields": {"sources": {"open": "[1]"}}}
    with pytest.warns(UserWarning, match="'sources'"):
        assert parse("a [1] b", form) == ("", "a [1] b", [])
