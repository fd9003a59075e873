"""The exit status is true whatever happens to the files, the streams and the machine."""

import os
import subprocess
import sys

import pytest
from support.batch import SMALL, generated, lowered_context, read, seeded, write
from support.command import COMMAND

from forerun.engines.cpu.engine import CpuEngine
from forerun.errors import EngineError
from forerun.tools.batch.output import Output


def swap(path, data):
    path.with_name("new").write_bytes(data)
    path.with_name("new").replace(path)


def append(path, data):
    with path.open("ab") as file:
        file.write(data)


MEDDLING = {
    "deleted": lambda path: path.unlink(),
    "moved": lambda path: path.rename("elsewhere"),
    "replaced": lambda path: swap(path, b'{"prompt": "mine"}\n'),
    "emptied": lambda path: os.truncate(path, 0),
    "cut short": lambda path: os.truncate(path, path.stat().st_size // 2),
    "added to": lambda path: append(path, b'{"prompt": "mine"}\n'),
    "rewritten": lambda path: path.write_bytes(path.read_bytes().replace(b'"', b"'")),
}


@pytest.mark.parametrize("when", [1, 40], ids=["early", "at the end"])
@pytest.mark.parametrize("name", ["in", "out", "out.job"])
@pytest.mark.parametrize("how", MEDDLING)
def test_a_file_that_changes_during_the_run_gives_status_2(batch, tmp_path, monkeypatch, how, name, when):
    # Longer than a reader's buffer, so that the change meets lines that are still unread.
    write(tmp_path / "in", [row | {"prompt": [5], "note": " " * 900} for row in seeded(40, 2)])
    path, add, left = tmp_path / name, Output.add, []

    def meddle(output, *given):
        add(output, *given)
        if output.done >= when and not left:
            MEDDLING[how](path)
            left.append(path.read_bytes() if path.exists() else None)

    monkeypatch.setattr(Output, "add", meddle)
    status, err = batch()
    assert (status, "has all" in err) == (2, False)
    assert name in err.splitlines()[-1]
    if how == "rewritten":  # in place and to the same size, which only the last check sees
        assert path.read_bytes().startswith(left[0])
    else:
        assert left == [path.read_bytes() if path.exists() else None]


def test_a_job_goes_on_once_its_input_is_whole_again(batch, target, tmp_path, monkeypatch):
    rows = [row | {"id": "a" * 900} for row in seeded(80, 3)]
    source, add = write(tmp_path / "in", rows), Output.add
    with monkeypatch.context() as patch:
        patch.setattr(Output, "add", lambda *given: (add(*given), os.truncate(source, 60_000)))
        assert batch()[0] == 2
    write(source, rows)
    assert batch()[0] == 0
    assert read(tmp_path / "out") == generated(target, rows)


def deaf_pipe():
    reader, writer = os.pipe()
    os.dup2(writer, 2)
    os.close(reader)


def all_closed():
    os.closerange(0, 3)


def full():
    os.dup2(os.open("/dev/full", os.O_WRONLY), 2)


@pytest.mark.parametrize("spoil", [deaf_pipe, all_closed, *[full] * (sys.platform == "linux")])
def test_a_stderr_that_takes_nothing_changes_no_status(target, tmp_path, spoil):
    rows = seeded(3, 4)
    write(tmp_path / "in", [row | {"column": 1} for row in rows])
    command = [*COMMAND, "batch", "in", "-o", "out", "-m", target, "--threads=1"]
    statuses = [
        subprocess.run([*command, *flags], cwd=tmp_path, preexec_fn=spoil).returncode
        for flags in ([], ["--top-k=3"])
    ]
    assert statuses == [0, 2]
    assert read(tmp_path / "out") == generated(target, rows)


@pytest.mark.parametrize("fault", [ZeroDivisionError(), MemoryError(), SystemExit(1)])
def test_no_unforeseen_fault_gives_status_1(batch, tmp_path, monkeypatch, fault):
    def fail(*_):
        raise fault

    write(tmp_path / "in", seeded(1, 1))
    monkeypatch.setattr(Output, "add", fail)
    assert batch()[0] == 2


def failed(folder):
    return ["error" in record for record in read(folder / "out")]


@pytest.mark.parametrize("fault", [EngineError("There is no memory left."), MemoryError()])
def test_a_line_that_the_engine_failed_is_answered_on_resume(batch, target, tmp_path, monkeypatch, fault):
    rows = [{"prompt": [5 + number, 6], "max_tokens": 1, "seed": 1} for number in range(4)]
    write(tmp_path / "in", rows)
    run = CpuEngine.run

    def failing(engine, passes):
        if any(list(each.tokens) == [6, 6] for each in passes):
            raise fault
        return run(engine, passes)

    with monkeypatch.context() as patch:
        patch.setattr(CpuEngine, "run", failing)
        assert (batch()[0], failed(tmp_path)) == (1, [False, True, False, False])
    assert batch()[0] == 0
    assert read(tmp_path / "out") == generated(target, rows)


def test_a_plainly_bad_line_loads_no_model_until_it_is_mended(batch, target, tmp_path, monkeypatch):
    rows = seeded(3, 4)
    write(tmp_path / "in", [rows[0], {"text": "a"}, rows[2]])
    assert batch()[0] == 1
    with monkeypatch.context() as patch:
        patch.setattr("forerun.cli.flags.load_pairs", None)
        status, err = batch()
        assert (status, "already has all 3 lines, 1 of them" in err) == (1, True)
    write(tmp_path / "in", rows)
    assert batch()[0] == 0
    assert read(tmp_path / "out") == generated(target, rows)


def test_no_reply_is_cut_by_a_context_that_memory_lowered(batch, long, tmp_path):
    context = lowered_context(long)
    asked = [(5, 3), (context - 3, 3), (context - 3, 9), (context + 3, 2)]
    rows = [{"prompt": [5] * size, "max_tokens": most, "seed": 1} for size, most in asked]
    posted = {"custom_id": "a", "url": "/v1/completions", "body": rows[2]}
    write(tmp_path / "in", [*rows, posted])
    flags = "-m", long, "--draft=lookup", "--logit-bias=70=100"
    status, err = batch(*flags, f"--cache-gb={SMALL}")
    assert (status, "2 replies were cut off" in err, "3 of them with an error" in err) == (1, True, True)
    assert (tmp_path / "out").read_text().count("raise --cache-gb") == 3
    assert batch(*flags, f"--cache-gb={SMALL * 2}")[0] == 0
    *plain, last = read(tmp_path / "out")
    assert plain == generated(long, rows, logit_bias={70: 100})
    assert last["response"]["body"]["usage"]["completion_tokens"] == 9


@pytest.mark.parametrize("first", [[], [f"--cache-gb={SMALL * 2}"]])
def test_a_resume_whose_flag_lowers_the_context_is_refused(batch, long, tmp_path, first):
    rows, flags = seeded(4, 5), ("-m", long, "--draft=lookup")
    write(tmp_path / "in", rows[:2])
    assert batch(*flags, *first)[0] == 0
    write(tmp_path / "in", rows)
    before = [(tmp_path / name).read_bytes() for name in ("out", "out.job")]
    status, err = batch(*flags, f"--cache-gb={SMALL}")
    assert (status, "--cache-gb lowers the context" in err) == (2, True)
    assert [(tmp_path / name).read_bytes() for name in ("out", "out.job")] == before
    assert batch(*flags, *first)[0] == 0


def test_a_run_that_left_only_errors_does_not_fix_the_context(batch, long, tmp_path):
    rows, flags = seeded(3, 5), ("-m", long, "--draft=lookup")
    write(tmp_path / "in", [{"prompt": [10**6]}])
    assert batch(*flags)[0] == 1
    for count in (2, 3):
        write(tmp_path / "in", rows[:count])
        assert batch(*flags, f"--cache-gb={SMALL}")[0] == 0


def test_an_unforeseen_fault_in_reading_a_line_fails_that_line_alone(batch, tmp_path, monkeypatch):
    write(tmp_path / "in", [{"prompt": "a", "seed": seed} for seed in (1, 0)])
    monkeypatch.setattr("forerun.tools.batch.asking.line_settings", lambda row: {"seed": 1 // row["seed"]})
    assert (batch("--max-tokens=2")[0], failed(tmp_path)) == (1, [False, True])
