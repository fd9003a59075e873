import json
import resource
import shutil
import signal
import subprocess

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion
from support import adapters, gguf_files, scripted, tiny
from support.batch import generated, read, seeded, under_way, write
from support.command import COMMAND

import forerun as library
from forerun.frontend.frontend import Frontend

HELLO = [{"role": "user", "content": "héllo"}]
CUT = "replies were cut off by max_tokens or the context, or ended inside a tool call."
THREE_DONE = f"3 {CUT}\nout already has all 3 lines.\n"


def test_each_line_gets_what_generate_gives_in_order(batch, target, tmp_path):
    rows = [*seeded(40, 30), {"messages": HELLO, "top_logprobs": 2}, {"prompt": [5, 6], "stop": ["a"]}]
    write(tmp_path / "in", rows)
    status, err = batch("--seed=7", "--temperature=1.2", "--max-tokens=9", "--draft=quantized")
    cut = sum(record["finish_reason"] == "length" for record in read(tmp_path / "out"))
    assert (status, err) == (0, f"{cut} {CUT}\nout has all 42 lines.\n")
    assert read(tmp_path / "out") == generated(target, rows, seed=7, temperature=1.2, max_tokens=9)
    assert sum(json.loads(line)["stats"]["new_tokens"] for line in (tmp_path / "out").open()) > 400


def test_a_line_without_a_seed_tells_the_one_that_it_got(batch, target, tmp_path):
    write(tmp_path / "in", [{"prompt": "a"}] * 2)
    batch("--temperature=1", "--max-tokens=12", "--system=Hi", "--logprobs", "--no-speculate")
    one, other = read(tmp_path / "out")
    assert one["token_ids"] != other["token_ids"]
    again = {"messages": [{"role": "system", "content": "Hi"}, {"role": "user", "content": "a"}]}
    assert [one] == generated(target, [again], seed=one["seed"], temperature=1, max_tokens=12, logprobs=True)


@pytest.mark.parametrize(
    ("flags", "asked"), [([], None), (["--speculate"], True), (["--no-speculate"], False)]
)
def test_only_the_flag_asks_to_speculate(batch, tmp_path, monkeypatch, flags, asked):
    seen, prepare = [], Frontend.prepare
    monkeypatch.setattr(Frontend, "prepare", lambda *given: seen.append(given[2]) or prepare(*given))
    write(tmp_path / "in", seeded(1, 1))
    batch(*flags)
    assert [settings.get("speculate") for settings in seen] == [asked]


def test_a_bad_line_gets_an_error_record_and_the_rest_goes_on(batch, tmp_path):
    bad = {
        b'{"prompt": "cut': "not JSON",
        b'{"prompt": "caf\xe9"}': "not UTF-8",
        b'"text"': "no JSON object",
        b'{"prompt": "a", "top_p": NaN}': "NaN",
        b'{"prompt": "a", "id": [1e999]}': "id has a number too large",
        b'{"custom_id": -1e999, "url": "/v1/completions", "body": {}}': "id has a number too large",
        b'{"a": %s' % (b"[" * 100_000): "nested",
        b'[{"prompt": "a"},': "starts an array",
        b'{"prompt": "%s"}' % (b"a" * 2**24): "bytes; shorten",
        b'{"prompt": "\\ud800"}': "surrogate",
        b'{"text": "a"}': "no prompt",
        b'{"prompt": ""}': "empty",
        b'{"prompt": 7}': "type int",
        b'{"prompt": [999]}': "token id",
        b'{"messages": "a"}': "not a list of messages",
        b'{"prompt": "a", "messages": [{}]}': "both",
        b'{"prompt": "a", "temperature": -1}': "temperature is -1",
        b'{"prompt": "a", "logit_bias": {"x": 1}}': "token id in logit_bias",
        b'{"id": "long", "prompt": "%s"}' % (b"a" * 500): "no room",
    }
    write(tmp_path / "in", [b"", *bad, {"prompt": "good", "topic": "mine"}])
    status, err = batch("--max-tokens=2")
    *errors, good = read(tmp_path / "out")
    assert status == 1
    assert "will get an error record. Line 2:" in err
    assert "ignored: 'topic'" in err
    assert f"{len(bad)} of them with an error" in err
    for number, (record, cause) in enumerate(zip(errors, bad.values(), strict=True), 2):
        assert record["line"] == number
        assert cause in record["error"]["message"]
    assert (errors[-1]["id"], errors[-1]["error"]["code"]) == ("long", "context_length_exceeded")
    assert len(good["token_ids"]) == 2
    assert batch("--max-tokens=2")[0] == 1


def test_an_openai_batch_file_gets_openais_results(batch, target, tmp_path):
    bodies = [
        ("/v1/chat/completions", {"model": "any", "messages": HELLO, "n": 2, "temperature": 1}),
        ("/v1/completions", {"prompt": ["a", "b"], "max_tokens": 3}),
        ("/v1/completions", {"prompt": "a", "max_tokens": 0, "echo": True}),
        ("/v1/embeddings", {"input": "a"}),
        ("/v1/chat/completions", {"messages": HELLO, "top_p": 7}),
        ("/v1/chat/completions", None),
    ]
    rows = [{"custom_id": f"r{i}", "method": "POST", "url": u, "body": b} for i, (u, b) in enumerate(bodies)]
    write(tmp_path / "in", rows)
    assert batch("--seed=3", "--max-tokens=8")[0] == 1
    results = read(tmp_path / "out")
    assert [list(result) for result in results] == [["id", "custom_id", "response", "error"]] * 6
    assert [result["custom_id"] for result in results] == [row["custom_id"] for row in rows]
    assert [result["response"]["status_code"] for result in results] == [200, 200, 200, 404, 400, 400]
    chat, texts, echo, _, refused, _ = (result["response"]["body"] for result in results)
    first, second = (choice.message.content for choice in ChatCompletion.model_validate(chat).choices)
    model = library.load(target)
    assert first == model.generate(HELLO, seed=3, max_tokens=8, temperature=1).text != second
    expected = [model.generate(prompt, raw=True, max_tokens=3).text for prompt in "ab"]
    assert [choice.text for choice in Completion.model_validate(texts).choices] == expected
    assert echo["choices"][0]["text"] == "a"
    assert refused["error"]["message"].startswith("Line 5: top_p")


def test_an_openai_line_may_spell_its_route_as_azure_does(batch, tmp_path):
    chats = [
        "/chat/completions",
        "v1/chat/completions/",
        "/openai/deployments/a/chat/completions?api-version=1",
    ]
    rows = [{"url": url, "body": {"messages": HELLO}} for url in chats]
    rows += [
        {"url": url, "body": {"prompt": "a"}} for url in ("/completions", "https://a.invalid/v1/completions")
    ]
    write(tmp_path / "in", [row | {"custom_id": "a"} for row in rows])
    status, err = batch("--max-tokens=2")
    assert (status, err.startswith("5 replies were cut off")) == (0, True)
    kinds = [record["response"]["body"]["object"] for record in read(tmp_path / "out")]
    assert kinds == ["chat.completion"] * 3 + ["text_completion"] * 2


def test_it_goes_on_after_a_kill_and_after_ctrl_c(batch, target, tmp_path):
    rows = seeded(90, 60)
    source, out = write(tmp_path / "in", rows), tmp_path / "out"
    with under_way(source, out, "-m", target, "--threads=1") as process:
        process.send_signal(signal.SIGSTOP)
        assert "Another run is writing" in batch()[1]
    with under_way(source, out, "-m", target, "--threads=1") as process:
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
        assert "the same command goes on" in process.stderr.read()
    kept = out.read_bytes().rpartition(b"\n")[0]
    status, err = batch("--threads=2", "--draft=quantized")
    assert (status, "Resuming after" in err) == (0, True)
    assert out.read_bytes().startswith(kept)
    assert read(out) == generated(target, rows)


def test_it_goes_on_after_a_full_disk(batch, target, tmp_path):
    rows = seeded(12, 9)
    write(tmp_path / "in", rows)
    done = subprocess.run(
        [*COMMAND, "batch", "in", "-o", "out", "-m", target],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000)),
        capture_output=True,
        text=True,
    )
    assert (done.returncode, (tmp_path / "out").stat().st_size) == (2, 2000)
    assert done.stderr.startswith("error: Cannot write out")
    assert batch()[0] == 0
    assert read(tmp_path / "out") == generated(target, rows)


def test_a_finished_job_is_left_as_it_is_and_another_is_refused(batch, target, tmp_path, monkeypatch):
    write(tmp_path / "in", seeded(3, 4))
    flags = ["--stop=zz", "--logit-bias=10=1", "--logit-bias=9=1"]
    batch(*flags)
    whole = (tmp_path / "out").read_bytes()
    monkeypatch.setattr("forerun.cli.flags.load_pairs", None)
    moved = shutil.copytree(target, tmp_path / "moved")
    assert batch(*flags[::-1], "-m", moved, "--no-speculate") == (0, THREE_DONE)
    others = {
        "--top-k=4": "without --top-k",
        "--system=Hi": "without --system",
        "--context-length=30": "without --context-length",
        "--quantize=int8": "without --quantize",
        "--stop=y": 'with --stop ["zz"]',
        f"--model={tiny.save(tmp_path / 'other', seed=1)}": "by another model",
    }
    for flag, cause in others.items():
        status, err = batch(*flags, flag)
        assert (status, cause in err) == (2, True)
    assert (tmp_path / "out").read_bytes() == whole


def test_a_job_is_tied_to_its_adapter_however_that_is_given(batch, target, tmp_path):
    write(tmp_path / "in", rows := seeded(2, 9))
    one, other = (adapters.by_hand(tmp_path / str(i), i, base_model_name_or_path=str(target)) for i in (0, 1))
    assert batch("--adapter", one)[0] == batch("-m", one)[0] == 0
    assert read(tmp_path / "out") == generated(one, rows) != generated(target, rows)
    for flags in ([], ["--adapter", other], ["-m", other]):
        assert "by another model" in batch(*flags)[1]


def test_a_quantized_job_is_answered_and_resumed_only_so(batch, target, tmp_path):
    write(tmp_path / "in", rows := seeded(3, 9))
    assert batch("--quantize=int4")[0] == 0
    model = library.load(target, quantize="int4", threads=1)
    settings = [{key: row[key] for key in row.keys() - {"id"}} for row in rows]
    assert [line["text"] for line in read(tmp_path / "out")] == [
        model.generate(**each).text for each in settings
    ]
    for flag, cause in {
        "--quantize=int8": 'with --quantize "int4"',
        "--quantize=q4": "must be 'int8'",
    }.items():
        status, err = batch(flag)
        assert (status, cause in err) == (2, True)


def test_a_gguf_job_goes_by_the_files_contents(batch, target, tmp_path):
    write(tmp_path / "in", rows := seeded(3, 9))
    assert batch("-m", gguf_files.save(tmp_path / "a.gguf", target))[0] == 0
    assert read(tmp_path / "out") == generated(tmp_path / "a.gguf", rows)
    gguf_files.save(tmp_path / "b-F32.gguf", target)
    assert batch("-m", ".:F32") == (0, THREE_DONE)
    gguf_files.save(tmp_path / "a.gguf", target, metadata={"llama.rope.freq_base": 501.0})
    assert "by another model" in batch("-m", "a.gguf")[1]


def test_a_line_under_rejection_ties_the_job_to_its_drafter(batch, tmp_path):
    write(tmp_path / "in", [{"prompt": "a", "rule": "rejection", "max_tokens": 3}])
    assert batch("--draft=quantized")[0] == 0
    assert 'with --draft "quantized"' in batch("--draft=lookup")[1]


def test_the_transformers_engine_runs_a_batch_and_is_part_of_the_job(batch, tmp_path):
    write(tmp_path / "in", seeded(2, 4))
    model = tiny.save(tmp_path / "even", hidden_size=72)
    assert batch("-m", model, "--engine=transformers")[0] == 0
    assert [len(record["token_ids"]) for record in read(tmp_path / "out")] == [1, 2]
    assert "pass --engine transformers" in batch("-m", model)[1]


@pytest.mark.parametrize(
    ("data", "files", "cause"),
    [
        (b"\n \n", "in -o out", "in is empty"),
        ('{"prompt": "a"}\n'.encode("utf-16"), "in -o out", "save it as UTF-8"),
        (b"id,prompt\n1,a\n", "in -o out", "No line of in is a JSON object"),
        (b'[\n {\n  "prompt": "a"\n }\n]\n', "in -o out", "No line of in is a JSON object"),
        (
            b'{"text": "a"}\n' * 30,
            "in -o out",
            "No line of in can be answered. Line 1: The line has no prompt",
        ),
        (b'{"prompt": 7}\n{"prompt": {}}\nbad', "in -o out", "No line of in can be answered"),
        (b'{"custom_id": "a", "url": "/v1/embeddings", "body": {}}', "in -o out", "no route"),
        (
            b'{"custom_id": "a", "url": "/v1/chat/completions", "body": {"seed": 1}}',
            "in -o out",
            "messages",
        ),
        (
            b'{"custom_id": "a", "url": "/completions", "body": {"prompt": "a", "top_p": 7}}',
            "in -o out",
            "top_p",
        ),
        (b'{"prompt": "a"}', "in -o out", "no-model"),
        (b'{"prompt": "a"}', "absent -o out", "Cannot read absent"),
        (b'{"prompt": "a"}', ". -o out", "not a regular file"),
        (b'{"prompt": "a"}', "in -o ./in", "overwrite the input"),
        (b'{"prompt": "a"}', "in -o .", "not a regular file"),
        (b'{"prompt": "a"}', "in -o -", "not a regular file"),
        (b'{"prompt": "a"}', "in -o absent/out", "Cannot write absent/out"),
        (b'{"prompt": "a"}', "in -o out --top-p 2", "top_p"),
        (b'{"prompt": "a"}', "in -o out --ray ray://127.0.0.1:1", "start on a node"),
    ],
)
def test_a_mistake_gives_one_line_and_leaves_no_file(batch, tmp_path, data, files, cause):
    (tmp_path / "in").write_bytes(data)
    status, err = batch("-m", "./no-model", files=files.split())
    assert (status, err.count("\n")) == (2, 1)
    assert cause in err
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == {"in": data}


@pytest.mark.parametrize(
    "words", ["--ray in -o out", "in --ray -o out", "in -o out --ray", "--ray local in -o out"]
)
def test_ray_may_stand_anywhere_and_says_so_if_it_is_not_installed(tmp_path, words):
    script = f"import sys; sys.modules['ray'] = None; {COMMAND[2]}"
    done = subprocess.run([*COMMAND[:2], script, "batch", *words.split()], cwd=tmp_path, capture_output=True)
    assert done.returncode == 2
    assert b'pip install "forerun[ray]"' in done.stderr


def test_a_cut_call_is_recorded_as_cut(batch, tmp_path):
    line = {"prompt": "Hi", "tools": [scripted.WEATHER], "parallel_tool_calls": False}
    write(tmp_path / "in", [line, line | {"max_tokens": 3}, line | {"stop_token_ids": [tiny.END + 4]}])
    batch("-m", scripted.save(tmp_path / "model", scripted.CALL))
    assert [each["finish_reason"] for each in read(tmp_path / "out")] == ["tool_calls", "length", "length"]
