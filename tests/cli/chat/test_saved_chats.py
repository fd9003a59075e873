import errno
import json
import os
import shutil
from pathlib import Path

import pytest
from support import scripted

from forerun import ForerunError
from forerun.settings.call import SETTINGS

SAMPLE = Path(__file__).with_name("chat_format_1.json")
SAMPLE_FLAGS = [
    "--tools",
    json.dumps([scripted.WEATHER]),
    "--system=Be brief.",
    "--temperature=0.5",
    "--seed=1",
]
SAMPLE_LINES = ["Is it raining in Paris? ☔", "Yes, 12 °C."]
SHORT = ["--max-tokens=6"]
HI = {"role": "user", "content": "hi"}


def read(name="a.json"):
    return json.loads(Path(name).read_text())


def write(body, encoding="utf-8"):
    Path("a.json").write_text(json.dumps(body), encoding)


def test_the_stored_sample_of_version_1_is_what_is_written_and_what_comes_back(chat):
    chat(*SAMPLE_LINES, "/save a.json", "Still.", flags=SAMPLE_FLAGS)
    assert read() == read(SAMPLE)
    assert {"reasoning_content", "tool_calls"} <= read()["messages"][2].keys()
    shutil.copy(SAMPLE, "b.json")
    shown = chat("/load b.json", "/save", "Still.")
    assert Path("b.json").read_bytes() == SAMPLE.read_bytes()
    assert "the result of weather" in shown.stderr.partition("Saved")[0]
    assert chat.asked[-1] == chat.asked[-2]


GROUPS = [
    "min_tokens 2|temperature 0.3|top_k 5|top_p 0.5|min_p 0.1|typical_p 0.9|seed -1|thinking no",
    "repetition_penalty 1.1|presence_penalty 1|frequency_penalty 1|logit_bias 7=-3|no_repeat_ngram_size 3",
    "bad_words x|bad_words_ids [[1,2]]|stop a b|stop_token_ids 4|include_stop_str_in_output 1|ignore_eos 1",
    'skip_special_tokens 0|chat_template_kwargs {"a":1}|schema {"const":1}|reasoning_effort low',
    "choices a b|thinking_budget 3|rule rejection|lenience 0.5|draft_tokens 2|prediction abc",
    f"tools {json.dumps([scripted.WEATHER])}|tool_choice weather|parallel_tool_calls 0",
    "regex a+",
    'grammar root ::= "a"',
    "num_beams 2",
]


def test_every_setting_that_changes_a_reply_comes_back(chat):
    lines = []
    for group in (["max_tokens 9", *group.split("|")] for group in GROUPS):
        reset = ["/clear", *(f"/unset {each.split()[0]}" for each in reversed(group))]
        lines += [*(f"/set {each}" for each in group), "/save! a.json", "hi", *reset]
        lines += ["/load a.json", "hi", *reset]
    chat(*lines)
    assert chat.asked[::2] == chat.asked[1::2]
    left = {name for name, it in SETTINGS.items() if "chat" in it.commands}
    assert left.difference(*(settings for _, settings in chat.asked)) == {
        "logprobs",
        "top_logprobs",
        "speculate",
    }


def test_a_file_is_private_and_saved_again_under_its_name(chat):
    chat("a", "/save '~/my chat.json'", "b", "/save", flags=SHORT)
    chat("/load my chat.json", "c", "/save ./my chat.json")
    assert len(read("my chat.json")["messages"]) == 6
    assert (os.listdir(), Path("my chat.json").stat().st_mode & 0o777) == (["my chat.json"], 0o600)  # noqa: PTH208


@pytest.mark.parametrize(
    ("content", "before"),
    [
        ("my notes", []),
        (SAMPLE.read_text(), []),
        (SAMPLE.read_text(), ["/load a.json", "/clear"]),
        (json.dumps([HI]), ["/load a.json"]),
        (json.dumps({"forerun_chat": 1, "title": "mine", "messages": []}), ["/load a.json"]),
    ],
    ids=["no chat", "another chat", "a cleared one", "another program's", "with a field of the user's"],
)
def test_save_replaces_another_file_only_when_told_to(chat, content, before):
    Path("a.json").write_text(content)
    with pytest.raises(ForerunError, match="/save!"):
        chat(*before, "/save a.json")
    assert Path("a.json").read_text() == content
    chat("/save! a.json")
    assert read() == {"forerun_chat": 1, "model": "speaker", "messages": []}


def test_save_keeps_a_file_that_has_changed_since(chat):
    Path("link.json").symlink_to("a.json")
    with pytest.raises(ForerunError, match="/save!"):
        chat("/save a.json", "/system Other.", "/save! link.json", "/save a.json")
    assert (Path("link.json").is_symlink(), len(read()["messages"])) == (True, 1)


@pytest.mark.parametrize("name", [".", os.devnull, "nowhere/a.json", "a" * 300, "a\x1bb"])
def test_a_place_that_takes_no_file_gives_one_line(chat, name):
    assert chat(f"/save! {name}", person=True).stderr.count("error:") == 1
    assert list(Path().iterdir()) == []


def test_a_failed_write_leaves_the_old_file(chat, monkeypatch):
    def full(number):
        raise OSError(errno.ENOSPC, "No space left on device")

    shutil.copy(SAMPLE, "a.json")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(ForerunError, match="No space left"):
        chat("/load a.json", "/system Other.", "/save")
    assert (list(Path().iterdir()), read()) == ([Path("a.json")], read(SAMPLE))


def test_nothing_is_saved_that_could_not_be_loaded(chat, monkeypatch):
    monkeypatch.setattr("forerun.cli.chat.saved.MAX_JSON_BYTES", 100)
    with pytest.raises(ForerunError, match="/load would refuse"):
        chat(f"/system {'a' * 100}", "/save a.json")
    assert not Path("a.json").exists()


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not JSON"),
        (SAMPLE.read_bytes()[:-9], "not JSON"),
        (b"[" * 10**5, "not JSON"),
        (b"\xff\xfe\xfd", "not JSON"),
        (None, "object"),
        ({"forerun_chat": 2, "turns": []}, "version 2"),
        ({"forerun_chat": "1", "messages": []}, "forerun_chat is '1'"),
        ({"messages": [], "temperature": float("nan")}, "not plain JSON"),
        ({"turns": []}, "messages"),
        (["hi"], "messages"),
        ([{"role": "boss", "content": "a"}], "role"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "not text"),
        ([{"role": "user", "content": "\ud800"}], "UTF-8"),
        ([{"role": "assistant", "tool_calls": [{}]}], "no name"),
        ({"messages": [HI], "top_k": 1, "temperature": -1}, "temperature"),
        ({"messages": [HI], "mirostat": 2}, "mirostat"),
        ({"messages": [HI], "n": 2}, "leave out n"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_by_its_cause_and_loses_nothing(chat, body, cause):
    Path("a.json").write_bytes(body if isinstance(body, bytes) else json.dumps(body).encode())
    [error] = [
        it
        for it in chat("a", "/load a.json", "b", flags=SHORT, person=True).stderr.split("\n")
        if "error:" in it
    ]
    assert ("a.json" in error, cause in error) == (True, True)
    assert (len(chat.prompts[1]), chat.asked[1][1]) == (3, {"max_tokens": 6})


@pytest.mark.parametrize(
    ("name", "cause"), [("gone.json", "cannot read"), ("/dev/zero", "16 MiB"), ("", "a file")]
)
def test_a_file_that_cannot_be_read_is_named(chat, name, cause):
    with pytest.raises(ForerunError, match=cause):
        chat(f"/load {name}")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_another_programs_request_loads_and_retry_answers_it(chat, encoding):
    parts = {"role": "user", "content": [{"type": "text", "text": "é"}]}
    write({"model": "other", "messages": [parts], "max_completion_tokens": 5.0, "stream": True}, encoding)
    assert "written with other" in chat("/load a.json", "/retry", flags=[*SHORT, "--seed=3"]).stderr
    assert chat.asked == [([parts], {"max_tokens": 5, "seed": 3})]


def test_only_the_calls_without_a_result_are_asked_for(chat):
    calls = [{"id": name, "function": {"name": name, "arguments": "{}"}} for name in "abc"]
    write(
        [
            HI,
            {"role": "assistant", "tool_calls": calls},
            {"role": "tool", "tool_call_id": "b", "content": "2"},
        ]
    )
    chat("/load a.json", "1", "3")
    [(prompt, _)] = chat.asked
    assert {each["tool_call_id"]: each["content"] for each in prompt[2:]} == {"a": "1", "b": "2", "c": "3"}


def test_loaded_text_stays_text(chat):
    text = "\x1b]0;title\x07\x9b2J[red]"
    call = {"function": {"name": text}}
    messages = [{"role": "system", "content": text}, {"role": "assistant", "tool_calls": [call]}]
    write({"model": text, "stop": [text], "messages": messages})
    shown = chat("/load a.json", "/system", "/set").stderr
    assert shown.replace("\n", "").isprintable()
    assert r"system: \x1b]0;title\x07\x9b2J[red]" in shown


def test_a_loaded_chat_has_the_flags_but_no_setting_of_the_chat_before_it(chat):
    write({"messages": [], "regex": "a+"})
    shown = chat("/save b.json", "/load a.json", "/set seed 1", "/load b.json", "hi", "/save", flags=SHORT)
    assert chat.asked == [([HI], {"max_tokens": 6})]
    assert "regex is not set" in shown.stderr
    assert read("b.json").keys() == {"forerun_chat", "model", "max_tokens", "messages"}


@pytest.mark.parametrize("name", ["Al's (1).json", r"Al\'s\ \(1\).json", r"'Al'\''s (1).json'"])
def test_a_name_may_be_typed_or_dragged_in(chat, name):
    chat(f"/save {name}", f"/load {name}")
    assert [path.name for path in Path().iterdir()] == ["Al's (1).json"]


def test_a_message_with_images_beside_its_text_is_refused(chat):
    write([HI | {"images": []}, HI | {"images": ["aGk="]}])
    with pytest.raises(ForerunError, match=r"messages\[1\] has images"):
        chat("/load a.json")
