import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.harmony import SPECIAL, TEMPLATE
from support.scripted import added_up

from forerun.text.parsing.harmony_parser import HarmonyParser
from forerun.text.parsing.model_format import response_format
from forerun.text.parsing.reply_parts import ReplyParts
from forerun.text.template.chat_template import ChatTemplate

FORM = response_format(None, ChatTemplate({"default": TEMPLATE}, {}))
NEXT, JSON = "<|end|><|start|>assistant", '{"n": "<|end|>}"}'
THINK, FINAL, REMARK = (f"<|channel|>{name}<|message|>" for name in ("analysis", "final", "commentary"))
CALL = "<|channel|>commentary to=functions.f <|constrain|>json<|message|>"
PYTHON = "<|channel|>analysis to=python code<|message|>print(1)"
F = [("f", JSON)]


def parsed(chunks, opening="", tools=("f",), cut=False, **options):
    parser = HarmonyParser(FORM, ReplyParts({name: {} for name in tools}, **options), opening)
    steps = [*map(parser.push, chunks), parser.push("", final=True, cut=cut)]
    reasoning, text, calls = added_up(steps)
    assert (reasoning, text, calls) == added_up([], parser.parts.whole)
    functions = [(call["function"]["name"], call["function"]["arguments"]) for call in calls]
    return reasoning, text, functions, parser.parts.unfinished


def read(text, **options):
    """The same whether the text comes whole or letter by letter."""
    whole = parsed([text], **options)
    assert whole == parsed(text, **options)
    return whole


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"{THINK}Hm.{NEXT}{FINAL}So.\n", ("Hm.", "So.", [])),
        (f"{THINK}Hm.{NEXT}{THINK}Ah.<|end|>{FINAL}So.<|end|>", ("Hm.\n\nAh.", "So.", [])),
        (f"{REMARK}Wait.{NEXT}{THINK}Hm.{NEXT}{FINAL}So.", ("Hm.", "Wait.\n\nSo.", [])),
        (f"<|channel|>commentary to=assistant{THINK}Hm.", ("Hm.", "", [])),
        ("<|channel|>final <|constrain|>json<|message|>{}", ("", "{}", [])),
        (f"{FINAL}Write <|end|> or {CALL}.", ("", f"Write <|end|> or {CALL}.", [])),
        (f"{THINK}Hm.{NEXT}{REMARK}Wait.{NEXT}{CALL}{JSON}", ("Hm.", "Wait.", F)),
        (f" to=functions.f<|channel|>commentary json<|message|>\n{JSON}\n", ("", "", F)),
        (f"{THINK}Hm.{NEXT} to=functions.f<|channel|>analysis<|message|>{JSON}<|call|>", ("Hm.", "", F)),
        (f"<|channel|>commentary to=functions.f<|channel|>commentary<|message|>{JSON}", ("", "", F)),
        (f"{CALL}{JSON}{NEXT}{CALL}", ("", "", [*F, ("f", "{}")])),
        ("<|channel|>analysis to=browser.search code<|message|>{}", ("", "", [("browser.search", "{}")])),
        (f'{CALL}{{"a": 1}}, "b": 2}}', ("", "", [("f", '{"a": 1}, "b": 2}')])),
        (PYTHON, ("", PYTHON, [])),
        ("No header. ", ("", "No header. ", [])),
        ("<|channel|>final So.", ("", "<|channel|>final So.", [])),
    ],
)
def test_each_message_goes_where_its_header_says(text, expected):
    assert read(text) == (*expected, False)


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        (f"{CALL}{JSON}", {"tools": ()}, ("", f"{CALL}{JSON}", [], False)),
        (f"{CALL}{JSON}{NEXT}{CALL}{JSON}", {"one_call": True}, ("", "", F, False)),
        (f'{FINAL}"{NEXT}{THINK}"', {"is_json": True}, ("", f'"{NEXT}{THINK}"', [], False)),
        (f"{THINK}Hm.{NEXT}<|channel|>fin", {"cut": True}, ("Hm.", "", [], False)),
        (CALL[:36], {"cut": True}, ("", "", [], True)),
        (CALL, {"cut": True}, ("", "", [], True)),
        (f'{CALL}{{"n": ', {}, ("", "", [("f", '{"n": ')], True)),
        (" on.", {"opening": f"{THINK}Hm.{NEXT}{FINAL}And so"}, ("", " on.", [], False)),
    ],
)
def test_the_request_and_the_replys_end_decide_the_rest(text, options, expected):
    assert read(text, **options) == expected


def test_the_thinking_and_the_arguments_stream():
    parser = HarmonyParser(FORM, ReplyParts({"f": {}}))
    steps = [parser.push(text) for text in (THINK, "Hm.", NEXT, CALL, '{"n"', ": 1}")]
    assert [step.reasoning for step in steps] == ["", "Hm.", "", "", "", ""]
    assert [[call["function"]["arguments"] for call in step.tool_calls] for step in steps[4:]] == [
        ['{"n"'],
        [": 1}"],
    ]


PIECES = [*SPECIAL[:5], NEXT, THINK, FINAL, CALL, " to=functions.f", "{", "}", '"', " ", "\n", "x", "<"]


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(PIECES), max_size=12), st.booleans())
def test_any_markup_is_read_alike_in_any_chunks(pieces, cut):
    assert parsed(pieces, cut=cut) == read("".join(pieces), cut=cut)


def test_a_checkpoints_response_template_does_not_replace_the_format():
    template = {"start_anchor": "<|start|>assistant", "fields": {"content": {}}}
    assert response_format(template, ChatTemplate({"default": TEMPLATE}, {})).is_harmony
