import json
from pathlib import Path

import pytest
from click.testing import CliRunner
from support import scripted, tiny

from forerun.cli.main import app
from forerun.model import Model


@pytest.fixture(scope="session")
def speaker(tmp_path_factory):
    """It thinks, answers, and calls a tool."""
    return scripted.save(tmp_path_factory.mktemp("chat") / "speaker")


@pytest.fixture(scope="session")
def babbler(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("chat") / "babbler", max_position_embeddings=10**6)


class Chat:
    """Runs `forerun chat` on these lines, and keeps each prompt and its settings in `asked`."""

    def __init__(self, model, monkeypatch):
        self.model, self.asked, self._patch, stream = model, [], monkeypatch, Model.stream

        def watched(model, prompt, **settings):
            self.asked.append((json.loads(json.dumps(prompt)), settings))
            return stream(model, prompt, **settings)

        monkeypatch.setattr(Model, "stream", watched)

    def __call__(self, *lines, flags=(), model=None, person=False):
        """For a person, it goes on after an error."""
        self._patch.setattr("click.testing._NamedTextIOWrapper.isatty", lambda it: person and it.mode == "r")
        words = ["chat", str(model or self.model), "--threads=1", *flags]
        return CliRunner().invoke(app, words, "".join(f"{line}\n" for line in lines), catch_exceptions=False)

    @property
    def prompts(self):
        return [[(each["role"], each["content"]) for each in prompt] for prompt, _ in self.asked]


@pytest.fixture
def chat(speaker, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(Path.cwd()))
    return Chat(speaker, monkeypatch)
