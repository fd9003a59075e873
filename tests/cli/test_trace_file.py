"""`--trace FILE`"""

import json
import shutil
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from support import scripted, tiny
from support.command import forerun

from forerun import ForerunError
from forerun.cli.flags import ModelFlags
from forerun.cli.main import app

SAMPLE = Path(__file__).with_name("trace_format_1.jsonl")
WORDS = ["One", " two", " three", " four", " five", " six"]
DRAFTER = f"def guess(ids):\n    return [ids[-1] + 1, {tiny.END + 1}]"


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", list(sys.path))
    scripted.save(Path("counter"), WORDS)
    Path("mine.py").write_text(DRAFTER)

    def invoke(*words, stdin="Count.\n"):
        flags = ["-m", "counter", "--draft", "mine.py:guess", "--draft-tokens", 2, "--seed", 1]
        return CliRunner().invoke(app, [*map(str, [*words, *flags])], stdin, catch_exceptions=False)

    return invoke


def read(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def untimed(line):
    return {
        name: type(value) if name == "time" or "seconds" in name else value for name, value in line.items()
    }


def test_the_stored_sample_of_version_1_is_what_is_written_and_is_appended_to(run):
    shutil.copy(SAMPLE, "t.jsonl")
    reply = json.loads(run("generate", "--trace", "t.jsonl", "--json").stdout)
    assert Path("t.jsonl").read_bytes().startswith(SAMPLE.read_bytes())
    sample = read(SAMPLE)
    new = read("t.jsonl")[len(sample) :]
    assert [*map(untimed, new)] == [*map(untimed, sample)]
    assert all(each.items() <= line.items() for each, line in zip(reply["trace"], new, strict=True))


def test_each_reply_of_a_chat_has_a_time_of_its_own(run):
    run("chat", "--trace", "t.jsonl", stdin="Count.\nAgain.\n")
    lines = read("t.jsonl")
    assert [line["position"] for line in lines] == [1, 3, 5] * 2
    assert [line["time"] for line in lines] == [lines[0]["time"]] * 3 + [lines[3]["time"]] * 3
    assert lines[0]["time"] < lines[3]["time"]


def test_a_torn_line_spoils_no_later_one(run):
    Path("t.jsonl").write_bytes(SAMPLE.read_bytes()[:50])
    run("generate", "--trace", "t.jsonl")
    assert [json.loads(line)["position"] for line in Path("t.jsonl").read_text().splitlines()[1:]] == [
        1,
        3,
        5,
    ]


@pytest.mark.parametrize("command", ["generate", "chat"])
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent/t.jsonl", "Cannot write --trace absent/t.jsonl .No such file"),
        ("counter", "Is a directory"),
        ("x" * 300, "too long"),
        ("mine.py", "mine.py exists, and is no trace"),
        ("link", "link exists, and is no trace"),
        ("later.jsonl", "no trace of version 1"),
    ],
)
def test_a_bad_file_is_refused_before_the_model_loads(run, monkeypatch, command, name, message):
    monkeypatch.delattr(ModelFlags, "load_each")
    Path("link").symlink_to("mine.py")
    Path("later.jsonl").write_text('{"forerun_trace": 12, "model": "a"}\n')
    with pytest.raises(ForerunError, match=message):
        run(command, "--trace", name)
    assert Path("mine.py").read_text() == DRAFTER


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a full device")
def test_a_full_disk_loses_no_reply_and_fails_the_command(run):
    status, out, error = forerun("generate", "Count.", "-m", "counter", "--trace", "/dev/full")
    assert (status, out) == (2, "".join(WORDS) + "\n")
    assert "No space left" in error.splitlines()[-1]
