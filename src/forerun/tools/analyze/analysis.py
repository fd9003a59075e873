"""For each drafter, what the paper predicts and what this machine gives."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from forerun import theory
from forerun.errors import ForerunError
from forerun.frontend.frontend import Frontend
from forerun.settings.call import Settings
from forerun.tools.analyze.measures import Record, observe, row_costs
from forerun.tools.bench.prompts import Case
from forerun.tools.bench.runs import PLAIN, SPECULATIVE, check_cases, interleave, own_columns
from forerun.tools.bench.summary import pool

MAX_GAMMA = 12


@dataclass(frozen=True)
class Prediction:
    """`curve` has the speed-up for each gamma from 0. The rest is at the best of those."""

    gamma: int
    speedup: float
    operations: float
    curve: list[float]


@dataclass(frozen=True)
class Verdict:
    """`formula` takes extra rows to be free, and `machine` takes their measured cost.

    `measured` is Algorithm 1 at the machine's gamma, and `planned` the default planner, both in decode
    speed over plain decoding's.
    """

    draft: str
    alpha: float
    c: float
    c_operations: float
    formula: Prediction
    machine: Prediction
    measured: float | None = None
    measured_tokens_per_pass: float | None = None
    planned: float | None = None


@dataclass(frozen=True)
class Analysis:
    positions: int
    plain_tokens_per_second: float | None
    row_costs: list[float]
    drafters: list[Verdict]


def steps(drafters: int, cases: int) -> int:
    """How far `analyze` will advance."""
    return 1 + cases * (2 + 2 * drafters)


def analyze(
    drafters: Mapping[str, Frontend],
    settings: Settings,
    cases: Sequence[Case],
    advance: Callable[[int], None],
) -> Analysis:
    """`drafters` share one target."""
    everyone = list(drafters.values())
    if everyone[0].engine.traits.draft_shapes == "none":
        raise ForerunError(
            "This model cannot roll back a rejected draft token, so no drafter can gain; use another."
        )
    check_cases(everyone[0], settings, cases)
    records, target_seconds = [Record() for _ in drafters], []
    for case in cases:
        target_seconds += observe(everyone, settings, case, records)
        advance(1)
    if not target_seconds:
        raise ForerunError("No reply was long enough to draft for; use other prompts, or more --max-tokens.")
    costs = row_costs(everyone[0], cases[0], MAX_GAMMA + 1)
    advance(1)

    verdicts = []
    columns = {PLAIN: own_columns(everyone[0], settings, ())[PLAIN]}
    for (name, frontend), record in zip(drafters.items(), records, strict=True):
        small = frontend.pair.draft.engine
        alpha = statistics.fmean(record.overlaps)
        c = statistics.median(record.seconds) / statistics.median(target_seconds)
        c_operations = 0.0 if small is None else small.pass_weights / frontend.engine.pass_weights
        formula = predict(alpha, c, c_operations, [1.0] * len(costs))
        machine = predict(alpha, c, c_operations, costs)
        verdicts.append(Verdict(name, alpha, c, c_operations, formula, machine))
        chain: Settings = {"rule": "rejection", "draft_tokens": machine.gamma}
        columns[f"chain {name}"] = own_columns(frontend, settings | chain, ())[SPECULATIVE]
        columns[f"planned {name}"] = own_columns(frontend, settings, ())[SPECULATIVE]

    timings = interleave(columns, cases, 1, advance)
    figures = {name: pool(column, timings[PLAIN]) for name, column in timings.items()}
    measured = [
        replace(
            verdict,
            measured=figures[f"chain {verdict.draft}"].ratio,
            measured_tokens_per_pass=figures[f"chain {verdict.draft}"].tokens_per_pass,
            planned=figures[f"planned {verdict.draft}"].ratio,
        )
        for verdict in verdicts
    ]
    return Analysis(len(target_seconds), figures[PLAIN].decode_tokens_per_second, costs, measured)


def predict(alpha: float, c: float, c_operations: float, costs: Sequence[float]) -> Prediction:
    """`costs[gamma]` is the target's pass over gamma + 1 rows. With all at 1, this is `theory.speedup`."""
    curve = [theory.expected_tokens(alpha, gamma) / (gamma * c + cost) for gamma, cost in enumerate(costs)]
    gamma = curve.index(max(curve))
    return Prediction(gamma, curve[gamma], theory.operations(alpha, gamma, c_operations), curve)
