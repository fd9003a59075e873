import json
import re
import signal
import subprocess
from dataclasses import asdict

import pytest
from support import tiny
from support.command import COMMAND, forerun
from support.terminal import Terminal

import forerun as library
from forerun.cli.values import READERS

LETTERS = dict.fromkeys(range(64, 90), 100)
LETTER_FLAGS = [f"--logit-bias={token}={bias}" for token, bias in LETTERS.items()]


@pytest.fixture(scope="module")
def model(target):
    return library.load(target)


def test_the_text_goes_to_stdout_and_one_line_to_stderr(target, model):
    status, out, err = forerun("generate", "-m", target, "hi", "--max-tokens", 12)
    assert (status, out) == (0, model.generate("hi", max_tokens=12).text + "\n")
    assert re.fullmatch(r"12 tokens, [\d.]+ tokens/s, [\d.]+ tokens for each target pass; cut off .*\n", err)


def test_json_is_the_reply_and_every_flag_reaches_it(target, model):
    settings = {"max_tokens": 30, "temperature": 1.2, "top_k": 9, "top_p": 0.9, "min_p": 0.02, "seed": 5}
    settings |= {
        "repetition_penalty": 1.2,
        "presence_penalty": 0.4,
        "frequency_penalty": 0.3,
        "top_logprobs": 2,
    }
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    flags += ["--system=Be brief", '--chat-template-kwargs={"opening": "So"}', "--stop=zzz", "--no-speculate"]
    found = json.loads(forerun("generate", "-m", target, "hi", "--json", *flags, *LETTER_FLAGS)[1])
    messages = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "hi"}]
    reply = model.generate(messages, logit_bias=LETTERS, chat_template_kwargs={"opening": "So"}, **settings)
    assert found | {"stats": None} == asdict(reply) | {"stats": None}
    assert (found["stats"]["target_passes"], found["stats"]["drafted"]) == (29, 0)


@pytest.mark.parametrize(
    "saved", ["a\nb é".encode(), "\ufeffa\r\nb é\r\n".encode()], ids=["clean", "windows"]
)
def test_the_prompt_may_come_from_stdin(target, model, saved):
    out = forerun("generate", "-m", target, "--raw", "--json", "--logprobs", "--max-tokens=3", stdin=saved)[1]
    assert (
        json.loads(out)["logprobs"]
        == asdict(model.generate("a\nb é", raw=True, max_tokens=3, logprobs=True))["logprobs"]
    )


def test_show_drafts_colours_each_token_by_where_it_came_from(target):
    flags = ["--draft", target, "--draft-tokens=2", "--max-tokens=7", "--show-drafts", "--logit-bias=64=100"]
    out = forerun("generate", "-m", target, "hi", "--rule=rejection", *flags)[1]
    assert re.findall(r"\x1b\[(\d+)ma\x1b\[0m", out) == ["33", "32", "32", "33", "32", "32", "33"]


@pytest.mark.parametrize(
    ("arguments", "stdin", "cause"),
    [
        ([""], b"", "prompt is empty"),
        ([], b"\n", "prompt is empty"),
        ([], "é".encode("utf-16"), "UTF-8"),
        (["x" * 400], b"", "no room"),
        (["hi", "--temperature=nan"], b"", "temperature"),
        (["hi", "--max-tokens=many"], b"", "--max-tokens"),
        (["hi", "--logit-bias=7"], b"", "--logit-bias"),
        (["hi", "--chat-template-kwargs={"], b"", "not JSON"),
        (["hi", "--logprobs"], b"", "--json"),
        (["hi", "--raw", "--system=a"], b"", "--raw"),
        (["hi", "--chat-template-kwargs=" + "[" * 10**5], b"", "not JSON"),
        (["hi", "--schema=/dev/zero"], b"", "16 MiB"),
        (["hi", "--prediction=/dev/zero"], b"", "--prediction /dev/zero"),
        (["Why", "is", "it"], b"", "in quotes"),
        (["hi", "--colour"], b"", "--colour"),
        (["hi", "--draft=./no\x1b[2J[red]where"], b"", "[red]where"),
    ],
)
def test_bad_input_gives_one_line_and_status_2(target, arguments, stdin, cause):
    status, out, err = forerun("generate", "-m", target, *arguments, stdin=stdin)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert cause in err
    assert "\x1b" not in err


def test_ctrl_c_stops_a_reply(tmp_path):
    endless = tiny.save(tmp_path, max_position_embeddings=10**6)
    command = [*COMMAND, "generate", "-m", endless, "hi", *LETTER_FLAGS]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.read(5)
        process.send_signal(signal.SIGINT)
        _, err = process.communicate(timeout=30)
    assert process.returncode == 130
    assert re.fullmatch(rb"stopped after \d+ tokens\n", err)


def test_chat_keeps_its_history_and_reads_it_only_once(target, model):
    out = forerun(
        "chat", target, "--json", "--max-tokens=8", *LETTER_FLAGS, stdin=b"one\n\ntwo\n/clear\none\n"
    )[1]
    first, second, third = map(json.loads, out.splitlines())
    turns = zip(["user", "assistant", "user"], ["one", first["text"], "two"], strict=True)
    expected = model.generate([{"role": r, "content": c} for r, c in turns], max_tokens=8, logit_bias=LETTERS)
    assert (second["text"], third["text"]) == (expected.text, first["text"])
    assert second["stats"]["cached_tokens"] == first["stats"]["prompt_tokens"] + 7


def test_a_prediction_is_a_text_or_a_file_of_it(tmp_path):
    text = "a line\n" * 1000
    (path := tmp_path / "old.txt").write_text(text, "utf-8-sig", newline="\r\n")
    for given, read in ((text, text), (path, text), (tmp_path, str(tmp_path))):
        assert READERS["TEXT|FILE"]("--prediction", str(given)) == read


def test_a_models_escape_character_stays_text_in_a_terminal(target, model):
    [escape] = model.tokenize("\x1b", raw=True)
    with Terminal("generate", "-m", target, "hi", "--max-tokens=2", f"--logit-bias={escape}=100") as terminal:
        assert rb"\x1b\x1b" in terminal.until(rb"2 tokens")
