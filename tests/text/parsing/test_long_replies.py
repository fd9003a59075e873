"""The work for a token does not grow with the reply."""

import tracemalloc
from dataclasses import replace

import pytest

from forerun.text.parsing.known_formats import _CALLS, _THINKING, QWEN_TAGS
from forerun.text.parsing.model_format import _read
from forerun.text.parsing.reply_parser import ReplyParser
from forerun.text.parsing.reply_parts import ReplyParts
from forerun.text.parsing.response_format import Region

GEMMA, MISTRAL = _CALLS[("<|tool_call>",)], _CALLS["[TOOL_CALLS]", "[ARGS]"]
QWEN, LLAMA, HERMES = QWEN_TAGS, _CALLS["ipython", '"parameters"'], _CALLS[()]
QWEN_CALL = "<tool_call>\n<function=f>\n<parameter=a>\n"
REPLIES = {
    "text": (LLAMA, "", "word "),
    "thinking": (HERMES, "<think>", "word "),
    "streamed call": (HERMES, '<tool_call>{"name": "f", "arguments": {"a": "', "word "),
    "tagged call": (QWEN, QWEN_CALL, "word "),
    "call in the thinking": (QWEN, f"<think>a {QWEN_CALL}", "word "),
    "call in a dialect": (GEMMA, '<|tool_call>call:f{a:<|"|>', "word "),
    "endless name": (MISTRAL, "[TOOL_CALLS]", "word "),
    "leading whitespace": (HERMES, "", "     "),
    "trailing whitespace": (HERMES, "a", "     "),
}


class CountedPattern:
    def __init__(self, pattern, scanned):
        self._pattern, self._scanned = pattern, scanned

    def search(self, text, start, **options):
        self._scanned.append(len(text) - start)
        return self._pattern.search(text, start, **options)

    def finditer(self, text, start, stop):
        self._scanned.append(stop - start)
        return self._pattern.finditer(text, start, stop)


def form_of(calls):
    return _read({"thinking": _THINKING[()], "tool_calls": calls, "content": {}})


@pytest.mark.parametrize("name", REPLIES)
def test_ten_times_the_tokens_scan_ten_times_the_text(name):
    calls, start, unit = REPLIES[name]
    form, scanned = form_of(calls), []

    def counted(marker):
        return marker and replace(marker, pattern=CountedPattern(marker.pattern, scanned))

    regions = {kind: Region(counted(each.open), counted(each.close)) for kind, each in form.regions.items()}
    parser, totals = ReplyParser(replace(form, regions=regions), ReplyParts({"f": {}})), []
    parser.push(start)
    for _ in range(10):
        for _ in range(200):
            parser.push(unit * 5)
        totals.append(sum(scanned))
    assert totals[-1] <= 12 * totals[0]


@pytest.mark.parametrize("name", REPLIES)
def test_a_token_does_not_copy_the_reply(name):
    calls, start, unit = REPLIES[name]
    parser, copies = ReplyParser(form_of(calls), ReplyParts({"f": {}})), 0
    tracemalloc.start()
    try:
        parser.push(start + unit * 10_000)
        for _ in range(50):
            tracemalloc.reset_peak()
            parser.push(unit)
            after, peak = tracemalloc.get_traced_memory()
            copies += peak - after > 40_000
    finally:
        tracemalloc.stop()
    assert copies < 5


def test_a_marker_that_took_long_to_end_still_opens_its_call():
    parser = ReplyParser(form_of(MISTRAL), ReplyParts({"f": {}}))
    for letter in f"[TOOL_CALLS]{'f' * 3000}[ARGS]{{}}":
        parser.push(letter)
    parser.push("", final=True)
    assert [call["function"] for call in parser.parts.whole.tool_calls] == [
        {"name": "f" * 3000, "arguments": "{}"}
    ]
