import json

import pytest
from support import scripted

from forerun import ForerunError
from forerun.cli.chat.commands import COMMANDS

ANSWER = "".join(scripted.ANSWER).strip()
TOOLS = ["--tools", json.dumps([scripted.WEATHER])]
SHORT = ["--max-tokens=6"]  # which ends after the answer
SAID = ("assistant", ANSWER)


@pytest.mark.parametrize(
    "line", ["/sav chat.json", "/no_think hi", "/clear all", "/exit now", "/Quit", "/größe"]
)
def test_an_unknown_command_never_reaches_the_model(chat, line):
    with pytest.raises(ForerunError, match=f"see /help, or write /{line.split()[0].lower()} to send"):
        chat(line)
    assert "error:" in chat(line, person=True).stderr
    assert chat.asked == []


def test_other_text_that_starts_with_a_slash_is_sent(chat):
    texts = ["/etc/hosts is what?", "// a comment", "/* b */", "/", "/2 halves", "/a.txt"]
    escaped = {"//save a": "/save a", "///save": "//save", "//exit": "/exit"}
    chat(*texts, *escaped, flags=SHORT)
    assert [text for role, text in chat.prompts[-1] if role == "user"] == [*texts, *escaped.values()]


def test_help_names_every_command_and_leaves_stdout_to_the_replies(chat):
    shown = chat("/help", "/?", "/set", "/system", "/exit", "never sent")
    assert all(shown.stderr.count(f"/{name} ") >= 2 for name in COMMANDS)
    assert (shown.stdout, chat.asked) == ("", [])


def test_the_system_message_changes_under_a_chat_and_outlasts_clear(chat):
    lines = ["a", "/system Be long.", "b", "/clear", "c", "/unset system", "d"]
    chat(*lines, flags=[*SHORT, "--system=Be brief."])
    assert chat.prompts == [
        [("system", "Be brief."), ("user", "a")],
        [("system", "Be long."), ("user", "a"), SAID, ("user", "b")],
        [("system", "Be long."), ("user", "c")],
        [("user", "c"), SAID, ("user", "d")],
    ]


@pytest.mark.parametrize(
    ("line", "settings"),
    [
        ("/set temperature 0.5", {"temperature": 0.5}),
        ("/set --top-k=3", {"top_k": 3}),
        ("/set repeat_penalty = 1.5", {"repetition_penalty": 1.5}),
        ("/set thinking off", {"thinking": False}),
        ("/set stop 'the end' x=1", {"stop": ("the end", "x=1")}),
        ("/set logit_bias 1=-5 2=3", {"logit_bias": {1: -5, 2: 3}}),
        ('/set schema {"const": "a b"}', {"schema": {"const": "a b"}}),
        (r"/set regex \d+ '", {"regex": r"\d+ '"}),
        ("/set seed", {}),
        ("/unset max_tokens", {"max_tokens": None}),
    ],
)
def test_set_takes_what_a_flag_does(chat, line, settings):
    chat(line, "hi", flags=SHORT)
    assert chat.asked[0][1] == {
        name: it for name, it in ({"max_tokens": 6} | settings).items() if it is not None
    }


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("/set temperature 0,7", "'0,7'"),
        ("/set temperature -1", "temperature is -1"),
        ("/set temprature 1", "did you mean temperature"),
        ("/set raw true", "no setting 'raw'"),
        ("/set stop 'a", "quotation"),
        ("/set logit_bias 99999=1", "99999"),
        ("/set min_tokens 7", "above max_tokens"),
        ("/set logprobs true", "--json"),
        ("/unset", "name"),
        ("/retry", "no reply"),
    ],
)
def test_a_bad_command_changes_nothing(chat, line, cause):
    assert cause in chat(line, "hi", flags=SHORT, person=True).stderr.partition("error:")[2]
    assert chat.asked == [([{"role": "user", "content": "hi"}], {"max_tokens": 6})]


def test_retry_replaces_the_last_reply_and_says_if_it_is_the_same(chat, babbler):
    flags = ["--max-tokens=20", "--json"]
    shown = chat("a", "/retry", "/set temperature 2", "/retry", "b", flags=flags, model=babbler)
    first, same, other, _ = (json.loads(line)["text"] for line in shown.stdout.splitlines())
    assert (first == same != other, shown.stderr.count("The same reply")) == (True, 1)
    assert chat.prompts == [[("user", "a")]] * 3 + [[("user", "a"), ("assistant", other), ("user", "b")]]


def test_retry_sends_a_message_that_failed_and_a_failed_retry_keeps_the_reply(chat):
    bad, mended = "/set regex (", "/unset regex"
    shown = chat("a", bad, "/retry", "b", mended, "/retry", flags=SHORT, person=True)
    assert shown.stderr.count("\nerror:") == 2
    assert chat.prompts[-1] == [("user", "a"), SAID, ("user", "b")]


def test_retry_replaces_a_call_that_waits_for_its_result(chat):
    chat("a", "/retry", "Rain", "/retry", flags=TOOLS)
    assert chat.prompts == [[("user", "a")]] * 2 + [[("user", "a"), SAID, ("tool", "Rain")]] * 2


def test_a_line_has_a_limit(chat, monkeypatch):
    monkeypatch.setattr("forerun.cli.chat.lines.MAX_CHARACTERS", 10)
    with pytest.raises(ForerunError, match="more than 10 characters"):
        chat("a" * 11)


def test_set_takes_the_system_message_as_unset_does(chat):
    chat("/set system Be brief.", "hi", flags=SHORT)
    assert chat.prompts == [[("system", "Be brief."), ("user", "hi")]]
