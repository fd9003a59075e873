"""Text on stdin beside a prompt."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from support import tiny
from support.command import COMMAND, forerun

import forerun as library

PIPES = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
# The pipe gets its text only once the model loads.
SLOW = """
import sys
from forerun.cli.flags import ModelFlags
load = ModelFlags.load
ModelFlags.load = lambda *given, **named: print(file=sys.stderr) or load(*given, **named)
"""


def logprobs(out):
    return [record["logprob"] for record in json.loads(out)["logprobs"]]


def expected(target, prompt, **settings):
    reply = library.load(target).generate(prompt, max_tokens=3, logprobs=True, **settings)
    return [record.logprob for record in reply.logprobs]


def arguments(target, *more):
    return ["generate", "-m", str(target), "--json", "--logprobs", "--max-tokens=3", *more]


@pytest.mark.parametrize(
    ("stdin", "flags", "prompt"),
    [
        ("a\nb é\n", [], "a\nb é\n\nSum up"),
        ("\ufeffa\r\nb é\r\n", [], "a\nb é\n\nSum up"),
        ("\n", [], "Sum up"),
        ("def f():\n", ["--raw"], "def f():\nSum up"),
        (
            "a",
            ["--system=Hi"],
            [{"role": "system", "content": "Hi"}, {"role": "user", "content": "a\n\nSum up"}],
        ),
    ],
)
def test_piped_text_comes_before_the_prompt(target, stdin, flags, prompt):
    out = forerun(*arguments(target, "Sum up", *flags), stdin=stdin.encode())[1]
    assert logprobs(out) == expected(target, prompt, raw="--raw" in flags)


def test_a_slow_writer_is_waited_for(target):
    command = [*COMMAND[:2], SLOW + COMMAND[2], *arguments(target, "Sum up")]
    with subprocess.Popen(command, **PIPES) as process:
        process.stderr.readline()
        assert logprobs(process.communicate(b"notes")[0]) == expected(target, "notes\n\nSum up")


def test_an_idle_pipe_is_not(target):
    with subprocess.Popen([*COMMAND, *arguments(target, "Sum up")], **PIPES) as process:
        assert process.wait(120) == 0
        assert logprobs(process.stdout.read()) == expected(target, "Sum up")


def test_the_unreadable_stdin_that_nohup_leaves_holds_no_text(target):
    with Path(os.devnull).open("wb") as stdin:
        out = subprocess.check_output([*COMMAND, *arguments(target, "Sum up")], stdin=stdin)
    assert logprobs(out) == expected(target, "Sum up")


def test_text_that_comes_too_late_is_an_error(tmp_path):
    # The reply is more than a pipe holds, so it cannot end before this reads it.
    folder = tiny.save(tmp_path)
    command = [*COMMAND, *arguments(folder, "Sum up", "--max-tokens=100", "--top-logprobs=100")]
    with subprocess.Popen(command, **PIPES) as process:
        assert b"No text has come" in process.stderr.readline()
        process.stdin.write(b"notes")
        process.stdin.flush()
        err = process.communicate()[1]
    assert (process.returncode, b"never read it" in err) == (2, True)
