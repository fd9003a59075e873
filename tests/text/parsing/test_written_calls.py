"""A reported call is exactly what the model wrote, or there is plainly no call and no text is lost."""

import json
import random
import re

import pytest
from support.scripted import added_up
from support.writers import WRITERS

from forerun.text.parsing.reply_parser import ReplyParser
from forerun.text.parsing.reply_parts import ReplyParts

TYPES = {"s": "string", "code": "string", "n": "integer", "x": "number", "on": "boolean", "at": "array"}
SCHEMA = {"properties": {key: {"type": kind} for key, kind in (TYPES | {"mark": "string"}).items()}}
TOOLS = dict.fromkeys(["f", "get-docs", "a.b_2"], SCHEMA)
TAME = [*"a7 \n\t\"'\\{}[],:é語😀", "  if a:\n", "null", "True", "1e999", "\\n", "\x01", "\u2028", "a < b"]
MARKUP = [
    *("<tool_call>", "</tool_call>", "</think>", "[TOOL_CALLS]", "[ARGS]", "<|python_tag|>", "]\n\n"),
    *("</parameter>", "<parameter=other>", "<parameter=n>", "</function>", "<function=f>"),
    *("</function>\n</tool_call>", "<tool_call|>", "<|tool_call>call:f{}", "</run>", "</py>", "<b>"),
]
# What a model leaves out, says twice or gets wrong, if the format has it.
SLIPS = [
    *((piece, "") for piece in ("</parameter>\n", "</function>\n", "</tool_call>", "<tool_call>")),
    *((piece, "") for piece in ('<|"|>', "<tool_call|>", "</>", "</run>", "</py>", '"', ",", "]")),
    *((piece, piece * 2) for piece in ("</parameter>\n", "</function>\n", "</tool_call>", "}")),
    *(("</parameter>", "</param>"), ("<parameter=", "<param="), ("\n</parameter>", "</parameter>")),
    *((', "', '}, "'), (",mark:", "},mark:"), ("</parameter>\n", "</parameter>\nand\n")),
]


def written_calls(rng, writer, pieces):
    def text():
        return "".join(rng.choices(pieces, k=rng.randrange(4)))

    def arguments(index):
        values = {
            **{key: text() for key in ("s", "code")},
            "n": rng.choice([0, -7, 12345678901234567890123]),
            "x": rng.choice([0.5, 3, 1e-30]),
            "on": rng.random() < 0.5,
            "at": [text(), {"k": None}],
        }
        return dict(rng.sample(sorted(values.items()), rng.randrange(4))) | {"mark": f"mark{index}z"}

    names = list(TOOLS)
    return [(rng.choice(names), arguments(i)) for i in range(1 if writer == "llama" else rng.randint(1, 3))]


def read(form, chunks, *, cut=False, opening=""):
    parser = ReplyParser(form, ReplyParts(TOOLS), opening)
    steps = [*map(parser.push, chunks), parser.push("", final=True, cut=cut)]
    assert added_up(steps) == added_up([], parser.parts.whole)
    return added_up(steps), parser.parts.called and not parser.parts.unfinished


def checked(rng, form, text, calls, **options):
    """The calls that a client would run, which are some of the written ones."""
    places = sorted(rng.sample(range(len(text) + 1), min(len(text), rng.choice([2, 30, len(text)]))))
    chunks = [text[start:end] for start, end in zip([0, *places], [*places, None], strict=True)]
    (reasoning, said, reported), whole = outcome = read(form, [text], **options)
    assert read(form, chunks, **options) == outcome, text
    found = []
    for function in (call["function"] for call in reported):
        try:
            found.append((function["name"], json.loads(function["arguments"])))
        except ValueError:
            assert not whole, text
    assert json.dumps(found) == json.dumps([call for call in calls if call in found]), repr(text)
    assert all(mark in f"{reasoning}{said}{reported}" for mark in re.findall(r"mark\dz", text)), repr(text)
    return found if whole else []


@pytest.fixture(params=WRITERS)
def case(request):
    writer = WRITERS[request.param]
    return request.param, writer.write, writer.form.naming(TOOLS), random.Random(15)


def test_odd_values_are_read_back(case):
    name, write, form, rng = case
    for _ in range(40):
        calls = written_calls(rng, name, TAME)
        assert checked(rng, form, write(calls), calls) == calls


def test_a_value_that_spells_markup_is_read_back_or_gives_no_call(case):
    name, write, form, rng = case
    read_back = 0
    for _ in range(60):
        calls = written_calls(rng, name, ["a", "\n", *MARKUP])
        # No reader could tell this from the end of one parameter and the start of the next.
        if not re.search(r"</parameter>(\\n)*<parameter=", repr(calls)):
            read_back += checked(rng, form, write(calls), calls) == calls
    assert read_back > 25


def test_a_slip_loses_and_changes_nothing(case):
    name, write, form, rng = case
    for _ in range(3):
        calls = written_calls(rng, name, ["a", " ", "\nb", "7"])
        # In a tag, broken JSON is a whole value: the string that the model wrote.
        calls = [(f, {k: v for k, v in each.items() if k != "at" or "tags" not in name}) for f, each in calls]
        text = write(calls)
        for right, wrong in SLIPS:
            if places := [each.start() for each in re.finditer(re.escape(right), text)]:
                at = rng.choice(places)
                checked(rng, form, text[:at] + wrong + text[at + len(right) :], calls)


def test_a_cut_call_is_never_whole(case):
    name, write, form, rng = case
    for _ in range(2):
        calls = written_calls(rng, name, [*TAME, "</function>", "</tool_call>", "<tool_call|>"])[:2]
        text = write(calls)
        for length in range(len(text)):
            found = checked(rng, form, text[:length], calls, cut=True)
            assert not found or len(found) == len(re.findall(r"mark\dz", text[:length]))


def test_calls_that_end_unclosed_thinking_count(case):
    name, write, form, rng = case
    close = form.regions["reasoning"].close.spelled()
    for _ in range(8):
        calls = written_calls(rng, name, TAME)
        text, opening = "Hm.\n" + "<|python_tag|>" * (name == "llama") + write(calls), form.think
        assert checked(rng, form, text, calls, opening=opening) == calls
        assert read(form, text, opening=opening)[0][:2] == ("Hm.", "")
        for more, cut in (("", True), (" So I could.", False), (f"{close}No.", False)):
            if name != "llama" or more != " So I could.":
                thought = (text + more).partition(close)[0]
                assert read(form, text + more, opening=opening, cut=cut)[0][::2] == (thought, [])


def test_a_call_that_the_prompt_has_begun_is_reported_whole(case):
    name, write, form, rng = case
    calls = written_calls(rng, name, TAME)[:1]
    text = write(calls)
    for length in range(0, text.index("mark0z"), 2):
        assert checked(rng, form, text[length:], calls, opening=text[:length]) == calls
