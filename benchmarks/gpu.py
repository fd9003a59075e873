"""The cuda engine's tests and speed, in one command that needs no network and ends within 8 minutes.

    python benchmarks/gpu.py
    TRITON_INTERPRET=1 python benchmarks/gpu.py --tiny    # tries the command itself, with no GPU

It takes about 20 GB on the GPU. Where Forerun is not installed, it first builds this checkout into a
temporary folder, with the scikit-build-core, nanobind, CMake and C++ compiler that are there.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).parents[1]
SECONDS = 470


def run(title: str, arguments: list[str], deadline: float, environment: dict[str, str]) -> bool:
    """In a process of its own, which frees the GPU as it ends, and which the deadline can stop."""
    print(f"\n== {title}", flush=True)
    started = time.monotonic()
    command = [sys.executable, "-u", *arguments]
    with subprocess.Popen(command, cwd=ROOT, env=environment, process_group=0) as process:
        try:
            outcome = "failed" if process.wait(max(0, deadline - started)) else "done"
        except subprocess.TimeoutExpired:
            outcome = "out of time"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
    print(f"== {outcome} after {time.monotonic() - started:.0f} s", flush=True)
    return outcome == "done"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--tiny", action="store_true", help="tiny shapes, and only the quick tests")
    size = "tiny" if parser.parse_args().tiny else "full"
    end = time.monotonic() + SECONDS
    tests = ["-m", "pytest", "-q", "tests/engines/cuda", "--ignore=tests/engines/cuda/test_compiling.py"]
    tests += ["-n0"] if size == "tiny" else ["-m", "large or not large", "--maxprocesses=8"]
    # Each leaves the later ones so many seconds. Compiling transformers' model is the longest wait.
    stages = [
        ("The engine's tests", tests, 250),
        ("Forerun", ["benchmarks/gpu_engine.py", size], 150),
        ("transformers, with a static cache and torch.compile", ["benchmarks/gpu_transformers.py", size], 0),
    ]
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"HF_HUB_OFFLINE": "1"}
        if find_spec("forerun") is None:
            offline = ["--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"]
            build = ["-m", "pip", "install", "-q", *offline, "--target", folder, "."]
            if not run("Building Forerun", build, end - 300, environment):
                sys.exit(1)
            environment["PYTHONPATH"] = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))
        passed = [run(title, arguments, end - spared, environment) for title, arguments, spared in stages]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
