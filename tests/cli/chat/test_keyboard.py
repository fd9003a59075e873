"""A chat in a pseudo-terminal."""

import json
import signal

import pytest
from support.terminal import Terminal

from forerun.cli.chat import keyboard

UP, ALT_ENTER, CTRL_C, CTRL_D = "\x1b[A", "\x1b\r", "\x03", "\x04"


def sent(path):
    return [each["content"] for each in json.loads(path.read_text())["messages"] if each["role"] == "user"]


def test_a_person_types_pastes_slips_saves_and_comes_back(speaker, tmp_path):
    env, file = {"XDG_STATE_HOME": str(tmp_path)}, tmp_path / "chat.json"
    with Terminal("chat", speaker, "--max-tokens=6", env=env) as terminal:
        terminal.press("pasted\rwhile it loads\r")
        terminal.until(rb"look it up")
        terminal.prompt()
        assert "look it up" in terminal.enter("\x1b[200~one\r\r/exit\r\n\ttwo é\x1b[201~")
        terminal.enter(f"three{ALT_ENTER}four")
        terminal.press("five\\\r")
        terminal.until(rb"five")
        terminal.enter("six")
        terminal.press(f"dropped{CTRL_C}")
        terminal.until(rb"Ctrl-D leaves")
        terminal.prompt()
        assert "There is no command /sav" in terminal.enter("/sav chat.json")
        assert "not UTF-8" in terminal.enter(b"caf\xe9 au lait")
        assert "Saved 8 messages" in terminal.enter(f"/save {file}")
        terminal.enter("a secret")
        terminal.press(CTRL_D)
        terminal.until(rb"\x1b\[\?2004l")
        assert terminal.process.wait(30) == 0
    assert sent(file) == ["pasted\nwhile it loads", "one\n\n/exit\n\ttwo é", "three\nfour", "five\nsix"]
    history = tmp_path / "forerun/history"
    assert [path.stat().st_mode & 0o777 for path in (history.parent, history)] == [0o700, 0o600]

    with (
        (tmp_path / "out").open("w") as out,
        Terminal("chat", speaker, "--max-tokens=6", env=env, stdout=out) as terminal,
    ):
        terminal.prompt()
        assert "user: five six" in terminal.enter(f"/load {file}")
        terminal.press("\x12secr")  # Ctrl-R
        terminal.until(rb"(?s)reverse-i-search.*et")
        terminal.enter("\r")
        terminal.enter(UP)
        terminal.enter("/save")
    assert sent(file)[4:] == ["a secret"] * 2
    assert (tmp_path / "out").read_text() == "Let me look it up.\n" * 2


def test_ctrl_c_stops_only_the_reply_and_no_history_writes_nothing(babbler, tmp_path):
    env = {"XDG_STATE_HOME": str(tmp_path)}
    with Terminal("chat", babbler, "--logit-bias=64=100", "--no-history", env=env) as terminal:
        terminal.prompt()
        for line in ("hi", "/retry"):
            terminal.press(f"{line}\r")
            terminal.until(rb"aaaaa")
            terminal.press(CTRL_C)
            terminal.until(rb"stopped after \d+ tokens")
            terminal.prompt()
        for _ in range(50):  # as a held key does it between two prompts
            terminal.process.send_signal(signal.SIGINT)
        assert "max_tokens is 1" in terminal.enter("/set max_tokens 1")
        terminal.press("/exit\r")
        terminal.until(rb"\x1b\[\?2004l")
        assert terminal.process.wait(30) == 0
    assert list(tmp_path.iterdir()) == []


def test_the_history_keeps_its_newest_entries_and_no_long_paste(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.setattr(keyboard, "_MAX_HISTORY_BYTES", 1000)
    history, typed = keyboard._file_history(), [f"{number}\n# é" for number in range(100)]
    for text in [*typed, "a" * 10_001]:
        history.append_string(text)
    kept = list(keyboard._file_history().load_history_strings())
    assert 5 < len(kept) < 20
    assert kept == typed[::-1][: len(kept)]


def test_a_chat_does_without_a_history_that_cannot_be_written(tmp_path, monkeypatch):
    (tmp_path / "forerun").touch()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    with pytest.warns(UserWarning, match="will not outlast"):
        history = keyboard._file_history()
    history.append_string("hi")
    assert history.get_strings() == ["hi"]
