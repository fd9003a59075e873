"""Every Ray here is one that these tests start, on loopback."""

import os
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from support.batch import SMALL, generated, lowered_context, read, seeded, under_way, write
from support.command import forerun
from support.server import eventually

HEAD = """
import sys
from forerun.tools.batch.ray_job import require_ray
require_ray("local")
from forerun.tools.batch.cluster import _connected, ray
with _connected("local", 2):
    print(ray.get_runtime_context().gcs_address, flush=True)
    sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def own_home(tmp_path, monkeypatch):
    """Ray keeps its clusters' token there."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")


def started_by(process, title=""):
    """The live processes in the session that it leads."""
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            command = (folder / "cmdline").read_text()
            if os.getsid(int(folder.name)) == process.pid and command and title in command:
                found.append(int(folder.name))
    return found


@pytest.mark.parametrize(
    "flags", [[], pytest.param(["--threads=1"], marks=pytest.mark.large)], ids=["one", "many"]
)
def test_a_local_ray_gives_generates_tokens_though_workers_are_killed(target, tmp_path, flags):
    rows = seeded(100, 20)
    unseeded = [{"id": f"free {i}", "prompt": "a", "temperature": 1, "max_tokens": 30} for i in range(4)]
    source, out = write(tmp_path / "in", [*rows, b"", b"bad", *unseeded]), tmp_path / "out"
    with under_way(source, out, "-m", target, *flags, "--ray") as process:
        assert started_by(process, "gcs_server")
        assert not started_by(process, "dashboard.py")  # which would call metadata services
        workers = started_by(process, "ray::MapWorker")
        for worker in workers:
            os.kill(worker, signal.SIGKILL)
        assert workers
        assert out.read_bytes().count(b"\n") < 100
        assert process.wait(300) == 1
        assert process.stderr.read().endswith("has all 105 lines, 1 of them with an error.\n")
        eventually(lambda: not started_by(process))
    records = read(out)
    assert records[:100] == generated(target, rows)
    assert records[100]["line"] == 102
    seeds = [row | {"seed": record["seed"]} for row, record in zip(unseeded, records[101:], strict=True)]
    assert records[101:] == generated(target, seeds)


@pytest.mark.large
def test_a_job_moves_between_one_machine_and_a_ray_at_an_address(target, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", HEAD], **pipes) as head:
        address = head.stdout.readline().strip()
        assert address.startswith("127.0.0.1:")
        # The cluster has neither this folder nor these kernels.
        monkeypatch.chdir(target.parent)
        monkeypatch.setenv("FORERUN_ISA", "portable")
        rows = seeded(120, 40)
        source, out = write(tmp_path / "in", rows[:5]), tmp_path / "out"
        job = "batch", source, "-o", out, "-m", target.name, "--logprobs"
        assert forerun(*job)[0] == 0

        write(source, rows)
        status, _, err = forerun(*job, "--ray", address, "--draft", "./absent")
        assert (status, err.splitlines()[-1].startswith("error: On the Ray node")) == (2, True), err
        with under_way(source, out, *job[4:], "--ray", address) as process:
            process.send_signal(signal.SIGINT)
            assert process.wait(120) == 130
        status, _, err = forerun(*job, f"--ray={address}", "--threads=1", "--draft=quantized")
        assert (status, "Resuming after" in err) == (0, True)
    assert read(out) == generated(target, rows, logprobs=True)


def test_an_address_with_no_ray_is_refused(target, tmp_path):
    source = write(tmp_path / "in", seeded(1, 1))
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = "{}:{}".format(*deaf.getsockname())
        status, _, err = forerun("batch", source, "-o", tmp_path / "out", "-m", target, "--ray", address)
    assert (status, err.count("\n")) == (2, 1)
    assert f"Cannot use the Ray at {address}" in err


@pytest.mark.large
def test_a_worker_that_keeps_dying_ends_the_job_and_loses_no_record(target, tmp_path):
    rows = seeded(2000, 40)
    source, out = write(tmp_path / "in", rows), tmp_path / "out"
    with under_way(source, out, "-m", target, "--ray") as process:

        def ended():
            for worker in started_by(process, "ray::MapWorker"):
                with suppress(ProcessLookupError):
                    os.kill(worker, signal.SIGKILL)
            return process.poll()

        assert eventually(ended, 200) == 2
        assert process.stderr.read().splitlines()[-1].startswith("error: Ray gave up")
    records = read(out)
    assert records == generated(target, rows[: len(records)])


def test_a_driver_that_ends_with_status_1_gives_status_2(batch, tmp_path, monkeypatch):
    write(tmp_path / "in", seeded(1, 1))
    monkeypatch.setattr("sys.executable", shutil.which("false"))
    monkeypatch.setattr("os.environ", dict(os.environ))
    status, err = batch("--ray")
    assert (status, err.count("\n"), "Ray's driver has died" in err) == (2, 1, True)


def kill_raylet(process, folder):
    [raylet] = started_by(process, "raylet/raylet\0--")
    os.kill(raylet, signal.SIGKILL)


MISHAPS = {
    "Ray's driver has died": kill_raylet,
    "out was deleted or moved": lambda process, folder: (folder / "out").rename(folder / "elsewhere"),
    "in has changed": lambda process, folder: os.truncate(folder / "in", 20_000),
}


@pytest.mark.large
@pytest.mark.parametrize("cause", MISHAPS)
def test_a_mishap_under_ray_gives_status_2_and_leaves_no_process(target, tmp_path, cause):
    source = write(tmp_path / "in", seeded(3000, 40))
    with under_way(source, tmp_path / "out", "-m", target, "--ray") as process:
        MISHAPS[cause](process, tmp_path)
        assert process.wait(200) == 2
        assert cause in process.stderr.read().splitlines()[-1]
        eventually(lambda: not started_by(process), 100)


@pytest.mark.large
def test_under_ray_a_lowered_context_spoils_no_line_for_good(batch, long, tmp_path):
    context = lowered_context(long)
    rows = [
        {"prompt": [5] * (context - 3 if i % 5 == 1 else 4), "max_tokens": 9, "seed": i} for i in range(20)
    ]
    flags = "-m", long, "--draft=lookup", "--logit-bias=70=100", "--ray"
    write(tmp_path / "in", rows[:18])
    status, err = batch(*flags, f"--cache-gb={SMALL}")
    assert (status, "4 of them with an error" in err) == (1, True)
    write(tmp_path / "in", rows)
    status, err = batch(*flags, f"--cache-gb={SMALL * 0.7}")
    assert (status, "--cache-gb lowers the context" in err) == (2, True)
    assert batch(*flags)[0] == 0
    assert read(tmp_path / "out") == generated(long, rows, logit_bias={70: 100})
