"""Pipes are UTF-8 under any locale, and a closed stream gives no traceback."""

import json
import os
import subprocess
import sys

import pytest
from support.command import COMMAND

TEXT = "é, 中 and 🙂"
# Python gives its streams this encoding just as it does a locale's, and no such locale need be installed.
LOCALES = [{"PYTHONIOENCODING": "latin-1"}, {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}]


@pytest.mark.parametrize("locale", LOCALES)
def test_a_piped_chat_is_read_and_written_as_utf_8(target, locale):
    schema = json.dumps({"const": TEXT})
    command = [*COMMAND, "chat", target, "--threads=1", "--schema", schema, "--max-tokens=200", "--seed=1"]

    def chat(*flags, env=None):
        return subprocess.run([*command, *flags], input=TEXT.encode(), capture_output=True, env=env).stdout

    assert json.loads(chat(env=os.environ | locale).decode()) == TEXT
    read = [
        json.loads(chat("--json", env=env))["stats"]["prompt_tokens"] for env in (os.environ | locale, None)
    ]
    assert read[0] == read[1]


def test_a_piped_message_is_utf_8(tmp_path):
    (tmp_path / "in").write_text(json.dumps({"prompt": "a", "top_p": TEXT}))
    command = [*COMMAND, "batch", tmp_path / "in", "-o", tmp_path / "out"]
    assert TEXT in subprocess.run(command, capture_output=True, env=os.environ | LOCALES[0]).stderr.decode()


@pytest.mark.parametrize(
    ("words", "spoil"),
    [
        (["generate"], lambda: os.close(0)),
        (["generate", "a"], lambda: os.close(1)),
        *[(["--version"], lambda: os.dup2(os.open("/dev/full", os.O_WRONLY), 1))] * (sys.platform == "linux"),
    ],
)
def test_a_stream_that_fails_gives_one_line_and_status_2(target, words, spoil):
    command = (
        [*COMMAND, *words, "-m", target, "--max-tokens=3"] if words[0] == "generate" else [*COMMAND, *words]
    )
    done = subprocess.run(command, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, preexec_fn=spoil)
    assert (done.returncode, done.stderr.splitlines()[-1][:6]) == (2, b"error:")
    assert b"Traceback" not in done.stderr


INTERRUPT = "lambda *_: os.kill(os.getpid(), signal.SIGINT)"
MOMENTS = {
    # The package itself must import nothing that is slow, since Ctrl-C is not yet ours then.
    "start": f"sys.addaudithook(lambda name, on: name == 'import' and on[0] == 'numpy' and ({INTERRUPT})())",
    "end": f"atexit.register(lambda: [({INTERRUPT})() for _ in range(2)])",
}


@pytest.mark.parametrize("moment", MOMENTS)
def test_ctrl_c_gives_no_traceback_while_python_imports_or_exits(moment):
    code = f"import atexit, os, signal, sys; {MOMENTS[moment]}; {COMMAND[-1]}"
    done = subprocess.run([*COMMAND[:-1], code, "--version"], capture_output=True)
    assert (done.returncode, done.stderr) == (130, b"")
