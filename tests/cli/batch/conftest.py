import warnings

import pytest
from support import tiny

from forerun.cli.main import main


@pytest.fixture(scope="session")
def long(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("long"), max_position_embeddings=4096)


@pytest.fixture
def batch(target, tmp_path, monkeypatch, capsys):
    """Runs the command in this process, from in to out. Gives its exit status and its stderr."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("warnings.showwarning", warnings.showwarning)

    def run(*flags, files=("in", "-o", "out")):
        words = ["forerun", "batch", *files, "-m", target, "--threads=1", *flags]
        monkeypatch.setattr("sys.argv", [str(word) for word in words])
        with pytest.raises(SystemExit) as ended:
            main()
        out, err = capsys.readouterr()
        assert not out
        return ended.value.code or 0, err

    return run
