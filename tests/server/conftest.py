import pytest
from support.server import serving

import forerun


@pytest.fixture(scope="session")
def server(target):
    with serving(target, "--draft", "quantized") as server:
        yield server
        assert "Traceback" not in server.log.read_text()


@pytest.fixture(scope="session")
def library(target):
    return forerun.load(target)
