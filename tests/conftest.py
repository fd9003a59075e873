import os
import shutil
import signal
import sys

import pytest
from support import tiny

from forerun.engines.cpu import _native

# Tests run side by side. There, torch's threads would wait for each other, and Ray's polite workers for ever.
os.environ |= {"OMP_NUM_THREADS": "1", "RAY_worker_niceness": "0"}
# A shell's background job ignores Ctrl-C, and so would each command that a test starts and interrupts.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Triton reads this when it is first imported, which transformers may do for any test.
if shutil.which("nvidia-smi") is None:
    os.environ.setdefault("TRITON_INTERPRET", "1")
collect_ignore = [] if sys.platform == "linux" else ["engines/cuda"]  # Triton is built only for Linux


@pytest.fixture(scope="session")
def target(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("target"))


@pytest.fixture(params=_native.instruction_sets())
def isa(request, monkeypatch):
    """Each instruction set that this CPU has."""
    monkeypatch.setenv("FORERUN_ISA", request.param)
    return request.param
