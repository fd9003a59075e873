"""Every Ray here is one that these tests start, on loopback."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from support.batch import generated, read, seeded, under_way, write
from support.command import forerun
from support.server import eventually

HEAD = """
import sys
import_ray("local")
with _connected("local", 2):
    print(ray.get_runtime_context().gcs_address, flush=True)
    sys.stdin.read()
"""


def started_by(process, title=""):
    """The live processes in the session that it leads."""
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            command = (folder / "cmdline").read_text()
            if os.getsid(int(folder.name)) == process.pid and command and command.startswith(title):
                found.append(int(folder.name))
    return found


def test_a_local_ray_gives_generates_tokens_though_workers_are_killed(target, tmp_path):
    rows = seeded(240, 60)
    unseeded = [{"id": f"free {i}", "prompt": "a", "temperature": 1, "max_tokens": 30} for i in range(20)]
    source, out = write(tmp_path / "in", [*rows, b"", b"bad", *unseeded]), tmp_path / "out"
    with under_way(source, out, "-m", target, "--threads=1", "--ray") as process:
        workers = started_by(process, "ray::MapWorker")
        for worker in workers:
            os.kill(worker, signal.SIGKILL)
        assert workers
        assert out.read_bytes().count(b"\n") < 150
        assert process.wait(300) == 1
        assert len(process.stderr.read().splitlines()) == 3
        eventually(lambda: not started_by(process))
    records = read(out)
    assert records[:240] == generated(target, rows)
    assert records[240]["line"] == 242
    seeds = [row | {"seed": record["seed"]} for row, record in zip(unseeded, records[241:], strict=True)]
    assert records[241:] == generated(target, seeds)


def test_a_job_moves_between_one_machine_and_a_ray_at_an_address(target, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", HEAD], **pipes) as head:
        address = head.stdout.readline().strip()
        assert address.startswith("127.0.0.1:")
        # The cluster has neither this folder nor these kernels.
        monkeypatch.chdir(target.parent)
        monkeypatch.setenv("FORERUN_ISA", "portable")
        rows = seeded(200, 60)
        source, out = write(tmp_path / "in", rows[:5]), tmp_path / "out"
        job = "batch", source, "-o", out, "-m", target.name, "--logprobs"
        assert forerun(*job)[0] == 0

        write(source, rows)
        status, _, err = forerun(*job, "--ray", address, "--draft", "./absent")
        assert (status, err.splitlines()[-1].startswith("error: On the Ray node")) == (2, True)
        with under_way(source, out, *job[4:], "--ray", address) as process:
            process.send_signal(signal.SIGINT)
            assert process.wait(120) == 130
        status, _, err = forerun(*job, f"--ray={address}", "--threads=1", "--draft=quantized")
        assert (status, "Resuming after" in err) == (0, True)
    assert read(out) == generated(target, rows, logprobs=True)
