import json

import pytest
from support import tiny
from support.command import forerun

from forerun import theory
from forerun.tools.analyze.prediction import predict


@pytest.fixture
def arguments(tmp_path, target):
    (tmp_path / "prompts.jsonl").write_text('{"prompt": "hello"}\n{"prompt": "the cat sat"}\n')
    return ["analyze", "-m", target, "--prompts", tmp_path / "prompts.jsonl", "--max-tokens", 31]


@pytest.mark.parametrize("temperature", [0, 1])
def test_alpha_tells_a_copy_from_a_stranger(tmp_path, target, arguments, temperature):
    stranger = tiny.save(tmp_path / "stranger", seed=5, num_hidden_layers=1)
    drafts = ["--draft", target, "--draft", stranger, "--draft", "lookup"]
    status, out, _ = forerun(*arguments, *drafts, "--temperature", temperature, "--json")
    found = json.loads(out)
    copy, other, lookup = found["drafters"]
    assert (status, found["positions"], found["row_costs"][0]) == (0, 2 * 29, 1)
    assert copy["alpha"] > 0.9 > 0.2 > other["alpha"]
    assert copy["c_operations"] == 1 > other["c_operations"] > lookup["c_operations"] == 0
    for each in found["drafters"]:
        alpha, c, formula = each["alpha"], each["c"], each["formula"]
        assert formula["curve"] == pytest.approx([theory.speedup(alpha, gamma, c) for gamma in range(13)])
        assert formula["speedup"] == max(formula["curve"])
        assert min(each["planned"], c) > 0
        assert (each["measured"] == 1) == (each["machine"]["gamma"] == 0)
        tokens = {run["gamma"]: run["formula_tokens"] for run in each["sweep"]}
        gammas = {1, 2, 4, 8, each["machine"]["gamma"]} - {0}
        assert tokens == pytest.approx({gamma: theory.expected_tokens(alpha, gamma) for gamma in gammas})
    assert copy["sweep"][0]["tokens_per_pass"] > 1.8 > 1.3 > other["sweep"][0]["tokens_per_pass"]


def test_it_prints_a_table_and_draws_the_curves(tmp_path, arguments):
    status, out, _ = forerun(*arguments, "--draft", "quantized", "--plot", tmp_path / "gain.svg")
    assert status == 0
    assert all(word in out for word in ("α", "formula", "measured", "quantized: speed-up against γ", "best"))
    assert all(title in out for title in ("by γ", "by depth", "by source"))
    assert "draft tokens in a round" in (tmp_path / "gain.svg").read_text()


def test_dear_rows_lower_the_best_gamma():
    free, dear = (predict(0.8, 0.05, 0.1, [1 + slope * rows for rows in range(13)]) for slope in (0, 0.25))
    assert (free.gamma, dear.gamma) == (theory.best_gamma(0.8, 0.05), 3)
    assert dear.speedup == pytest.approx(theory.expected_tokens(0.8, 3) / (3 * 0.05 + 1.75))
    assert dear.operations == pytest.approx(theory.operations(0.8, 3, 0.1))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--max-tokens", 1], "more --max-tokens"),
        (["--draft", "./absent"], "no folder"),
        (["--plot", "a.x"], "a.x"),
    ],
)
def test_bad_input_gives_one_line(arguments, flags, cause):
    status, out, error = forerun(*arguments, *flags)
    assert (status, out) == (2, "")
    assert cause in error.splitlines()[-1]
