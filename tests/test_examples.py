"""Each program in examples/ runs as a user would run it, and prints something true."""

import re
import runpy
from itertools import combinations
from pathlib import Path
from statistics import fmean

import pytest

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.fixture
def run(request, tmp_path, monkeypatch, capsys):
    """Runs the program that the test is named after, in `tmp_path`, and gives its output.

    A first argument is a model. Without one the program takes its own, so the test is marked `real`.
    """
    program = EXAMPLES / f"{request.node.originalname.removeprefix('test_')}.py"

    def run(*arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr("sys.argv", [str(program), *map(str, arguments)])
        runpy.run_path(str(program), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_every_program_has_a_test():
    assert [path.name for path in EXAMPLES.glob("*.py") if f"test_{path.stem}" not in globals()] == []


@pytest.mark.real
def test_pass_at_k(run):
    output = run()
    sums = re.findall(r"(\d+) \+ (\d+): (.*) \(", output)
    right = [[answer == str(int(a) + int(b)) for answer in answers.split()] for a, b, answers in sums]
    found = {int(k): float(chance) for k, chance in re.findall(r"pass@(\d+): (.*)", output)}
    counted = {k: fmean(any(drawn) for each in right for drawn in combinations(each, k)) for k in (1, 4, 8)}
    assert found == pytest.approx(counted, abs=1e-3)
    assert 0 < found[1] < found[8], "the samples of some prompt differ, and some are right"


@pytest.mark.real
def test_watermark(run):
    found = re.findall(r"^With.*: z = (\S+), (.*)", run(), re.MULTILINE)
    assert [verdict for _, verdict in found] == ["not marked", "marked"]
    assert abs(float(found[0][0])) < 3


@pytest.mark.real
def test_classify(run):
    assert [line.partition(":")[0] for line in run().splitlines()] == ["positive", "negative"] * 2


def test_own_drafter(run, target):
    found = re.findall(r"^(\w+), (\w+): \d+ of (\d+) draft .*; (.*) plain", run(target), re.MULTILINE)
    assert {(name, rule): verdict for name, rule, drafted, verdict in found if int(drafted)} == {
        (name, rule): verdict
        for name in ("copy_on", "ngram_q")
        for rule, verdict in (("coupled", "the same tokens as"), ("rejection", "other tokens than"))
    }


def test_plot_trace(run, target, tmp_path):
    sample = Path(__file__).parent / "cli" / "trace_format_1.jsonl"
    for source, tokens in ((target, 63), (sample, 6)):
        assert run(source).endswith(f"rounds, which gave {tokens} tokens.\n")
        assert (tmp_path / "trace.png").read_bytes().startswith(b"\x89PNG")
        (tmp_path / "trace.png").unlink()
