import pytest
from support import tiny

from forerun.engines.cpu import _native


@pytest.fixture(scope="session")
def target(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("target"))


@pytest.fixture(params=_native.instruction_sets())
def isa(request, monkeypatch):
    """Each instruction set that this CPU has."""
    monkeypatch.setenv("FORERUN_ISA", request.param)
    return request.param
