from pathlib import Path

import pytest

from forerun import ForerunError
from forerun.tools.bench.prompts import Case, read_cases
from forerun.tools.bench.runs import Timing, interleave
from forerun.tools.bench.summary import Round, summarize

CASES = [Case(1, "a", "x"), Case(2, "b", "y")]


def timing(tokens, seconds, passes, **more):
    return Timing("", tokens, 1.0, seconds, [0] * tokens, passes, **more)


def test_speeds_are_pooled_over_each_prompts_median():
    plain = [[timing(11, 10, 10)] * 3, [timing(31, 30, 30)] * 3]
    fast = [[timing(11, seconds, 5) for seconds in (2, 99, 1)], [timing(31, 18, 15)] * 3]
    summary = summarize(CASES, {"plain": plain, "speculative": fast})
    total = summary.total["speculative"]
    assert (total.decode_tokens_per_second, total.ratio, total.tokens_per_pass) == (2, 2, 2)
    assert total.spread == pytest.approx((30 / 18, 5))
    assert (total.end_to_end_tokens_per_second, total.equal_replies) == (42 / 22, 2)
    assert summary.tasks["a"]["speculative"].ratio == 5


def test_a_round_splits_into_target_drafter_and_the_rest():
    fast = timing(11, 2.0, 4, rows=24, target_seconds=1.5, drafter_seconds=0.375)
    summary = summarize(CASES[:1], {"plain": [[timing(11, 4, 10)]], "speculative": [[fast]]})
    assert summary.round == Round(6, 375, 93.75, 31.25)


def test_replies_of_one_token_have_no_decode_speed():
    summary = summarize(CASES[:1], {name: [[timing(1, 0, 0)]] for name in ("plain", "speculative")})
    assert (summary.total["speculative"].ratio, summary.round) == (None, None)


def test_the_columns_take_turns_at_going_first():
    order = []
    interleave(
        {name: lambda case, name=name: order.append(name + case.prompt) for name in "PS"}, CASES, 2, int
    )
    assert order == ["Px", "Sx", "Sy", "Py", "Sx", "Px", "Py", "Sy"]


def test_a_file_as_windows_saves_it_reads_like_a_clean_one(tmp_path):
    (tmp_path / "p").write_bytes(
        '\ufeff{"prompt": "a\u2028é", "id": 1}\r\n \r\n{"prompt": "b", "task": "t"}\r\n'.encode()
    )
    assert read_cases(tmp_path / "p") == [Case(1, "prompts", "a\u2028é"), Case(3, "t", "b")]


@pytest.mark.parametrize(
    "line", ["{", "[]", '{"prompt": ""}', '{"prompt": 3}', '{"prompt": "a", "prediction": 1}']
)
def test_a_bad_line_is_named_by_its_number(tmp_path, line):
    (tmp_path / "p").write_text('{"prompt": "a"}\n\n' + line)
    with pytest.raises(ForerunError, match="Line 3"):
        read_cases(tmp_path / "p")


def test_a_table_saved_with_nulls_for_its_gaps_reads_like_one_without(tmp_path):
    (tmp_path / "p").write_text('{"prompt": null, "messages": null, "audio": "a.wav", "task": null}')
    assert read_cases(tmp_path / "p") == [Case(1, "prompts", "", audio=tmp_path / "a.wav")]


def test_a_file_past_the_limits_is_refused_unless_only_its_start_is_taken(tmp_path):
    (tmp_path / "p").write_text('{"prompt": "a"}\n' * 10_001 + "{")
    assert len(read_cases(tmp_path / "p", 10_000)) == 10_000
    with pytest.raises(ForerunError, match="more than 10,000 prompts"):
        read_cases(tmp_path / "p")
    with pytest.raises(ForerunError, match=r"Line 1 .* more than 16,777,216 bytes"):
        read_cases(Path("/dev/zero"))
