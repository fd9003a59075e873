"""From single timings to the figures that are reported."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

from forerun.tools.bench.prompts import Case
from forerun.tools.bench.runs import PLAIN, SPECULATIVE, Timing, Timings


@dataclass(frozen=True)
class Figures:
    """One column over some prompts, pooled. A speed is None where no reply had a second token.

    Decode speed is the tokens after the first over the time after the first. The ratios are to
    plain decoding, and `spread` holds the lowest and the highest prompt's decode ratio.
    """

    prompts: int
    tokens: int
    decode_tokens_per_second: float | None
    first_token_seconds: float
    end_to_end_tokens_per_second: float
    tokens_per_pass: float | None
    ratio: float | None
    spread: tuple[float, float] | None
    end_to_end_ratio: float
    equal_replies: int


@dataclass(frozen=True)
class Round:
    """The mean speculative round. The rest is Python, sampling, and moving rows within KV caches."""

    rows: float
    target_ms: float
    drafter_ms: float
    rest_ms: float


@dataclass(frozen=True)
class Summary:
    """Each of these maps a column's name to its figures."""

    total: dict[str, Figures]
    tasks: dict[str, dict[str, Figures]]
    prompts: list[dict[str, Figures]]
    round: Round | None


def summarize(cases: Sequence[Case], timings: Timings) -> Summary:
    def over(indices: Sequence[int]) -> dict[str, Figures]:
        plain = [timings[PLAIN][i] for i in indices]
        return {name: pool([column[i] for i in indices], plain) for name, column in timings.items()}

    everything = range(len(cases))
    tasks: dict[str, list[int]] = {}
    for index, case in enumerate(cases):
        tasks.setdefault(case.task, []).append(index)
    return Summary(
        total=over(everything),
        tasks={task: over(indices) for task, indices in tasks.items()},
        prompts=[over([i]) for i in everything],
        round=_round([timing for repeats in timings[SPECULATIVE] for timing in repeats]),
    )


def _median(repeats: Sequence[Timing]) -> Timing:
    return replace(
        repeats[0],
        first_seconds=statistics.median(timing.first_seconds for timing in repeats),
        decode_seconds=statistics.median(timing.decode_seconds for timing in repeats),
        passes=statistics.median_low(timing.passes for timing in repeats),
    )


def _over(top: float | None, bottom: float | None) -> float | None:
    return top / bottom if top and bottom else None


def _decode(timings: Sequence[Timing]) -> float | None:
    seconds = sum(each.decode_seconds for each in timings)
    return _over(sum(max(0, each.tokens - 1) for each in timings), seconds)


def _end_to_end(timings: Sequence[Timing]) -> float:
    seconds = sum(each.first_seconds + each.decode_seconds for each in timings)
    return sum(each.tokens for each in timings) / seconds


def _same(timing: Timing, plain: Timing) -> bool:
    """A server tells no token ids, so there the text decides."""
    return timing.token_ids == plain.token_ids if timing.token_ids else timing.text == plain.text


def pool(column: Sequence[Sequence[Timing]], plain_column: Sequence[Sequence[Timing]]) -> Figures:
    own, plain = [_median(repeats) for repeats in column], [_median(repeats) for repeats in plain_column]
    ratios = [ratio for a, b in zip(own, plain, strict=True) if (ratio := _over(_decode([a]), _decode([b])))]
    return Figures(
        prompts=len(own),
        tokens=sum(each.tokens for each in own),
        decode_tokens_per_second=_decode(own),
        first_token_seconds=statistics.mean(each.first_seconds for each in own),
        end_to_end_tokens_per_second=_end_to_end(own),
        tokens_per_pass=_over(sum(each.tokens - 1 for each in own), sum(each.passes for each in own)),
        ratio=_over(_decode(own), _decode(plain)),
        spread=(min(ratios), max(ratios)) if ratios else None,
        end_to_end_ratio=_end_to_end(own) / _end_to_end(plain),
        equal_replies=sum(
            all(_same(each, first) for each in repeats) for repeats, first in zip(column, plain, strict=True)
        ),
    )


def _round(timings: Sequence[Timing]) -> Round | None:
    rounds = sum(timing.passes for timing in timings)
    if not rounds:
        return None
    target = 1000 * sum(timing.target_seconds for timing in timings) / rounds
    drafter = 1000 * sum(timing.drafter_seconds for timing in timings) / rounds
    whole = 1000 * sum(timing.decode_seconds for timing in timings) / rounds
    return Round(sum(timing.rows for timing in timings) / rounds, target, drafter, whole - target - drafter)
