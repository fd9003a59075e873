"""For each drafter, what the paper predicts and what this machine gives."""

import statistics
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from forerun.decoding.trace import Round
from forerun.drafting.draft_model import source_name
from forerun.errors import ForerunError
from forerun.frontend.frontend import Frontend
from forerun.settings.call import Settings
from forerun.tools.analyze.acceptance import Acceptance, acceptance
from forerun.tools.analyze.encoder_passes import EncoderPasses
from forerun.tools.analyze.measures import MAX_GAMMA, Record, observe, row_costs
from forerun.tools.analyze.prediction import Prediction, predict
from forerun.tools.bench.prompts import Case
from forerun.tools.bench.runs import PLAIN, SPECULATIVE, Timings, check_cases, interleave, own_columns
from forerun.tools.bench.summary import pool


@dataclass(frozen=True)
class Run:
    """Algorithm 1 at one gamma. `formula_tokens` is the paper's prediction of `tokens_per_pass`."""

    gamma: int
    speedup: float | None
    tokens_per_pass: float | None
    formula_tokens: float


@dataclass(frozen=True)
class Depth:
    """Of the draft tokens of Algorithm 1 at this depth. The paper takes the share accepted to be alpha."""

    depth: int
    tried: int
    accepted: int


@dataclass(frozen=True)
class Verdict:
    """`formula` takes extra rows to be free and replies to be endless. `machine` takes the rows' measured
    cost, the replies' lengths, and `prefill`: the drafter's prefill for a reply, in passes of the target.

    `measured` is Algorithm 1 at the machine's gamma, and `planned` the default planner.
    Both are in decode speed over plain decoding's. Algorithm 1 prefills the drafter, its encoder too, after
    the first token, so `measured` pays for that. At a gamma of 0 it is plain decoding, so it is 1.

    Only a head or a function that returns token ids has a `reach`, as `predict` takes it. Its alpha is that
    of its first draft token. With `one_pass`, its c is for a whole round.

    `by_depth` pools the runs of the `sweep`, and `by_source` is of the planner's run.
    """

    draft: str
    alpha: float
    c: float
    c_operations: float
    prefill: float
    formula: Prediction
    machine: Prediction
    reach: Sequence[float] = ()
    one_pass: bool = False
    measured: float | None = None
    measured_tokens_per_pass: float | None = None
    planned: float | None = None
    sweep: Sequence[Run] = ()
    by_depth: Sequence[Depth] = ()
    by_source: Mapping[str, Acceptance] = field(default_factory=dict)


@dataclass(frozen=True)
class Analysis:
    positions: int
    plain_tokens_per_second: float | None
    row_costs: list[float]
    drafters: list[Verdict]


def steps(drafters: int, cases: int, gammas: int = 0) -> int:
    """How far `analyze` will advance."""
    return 1 + cases * (2 + (2 + gammas) * drafters)


def analyze(
    drafters: Mapping[str, Frontend],
    settings: Settings,
    cases: Sequence[Case],
    advance: Callable[[int], None],
    gammas: Collection[int] = (),
) -> Analysis:
    """`drafters` share one target. Algorithm 1 is timed at the machine's best gamma, and at `gammas`."""
    everyone = list(drafters.values())
    if everyone[0].engine.traits.draft_shapes == "none":
        raise ForerunError(
            "This model cannot roll back a rejected draft token, so no drafter can gain; use another."
        )
    check_cases(everyone[0], settings, cases)
    records, encoder_passes = [Record() for _ in drafters], EncoderPasses(everyone[0])
    target_seconds, lengths = [], []
    for case in cases:
        seconds, length = observe(everyone, settings, case, records, encoder_passes)
        target_seconds += seconds
        lengths += [length] * bool(seconds)
        advance(1)
    if not target_seconds:
        raise ForerunError("No reply was long enough to draft for; use other prompts, or more --max-tokens.")
    costs = row_costs(everyone[0], cases[0], MAX_GAMMA + 1, encoder_passes.prefixes)
    advance(1)

    verdicts, target_pass, lend = [], statistics.median(target_seconds), encoder_passes.lend
    columns = {PLAIN: own_columns(everyone[0], settings, (), lend)[PLAIN]}
    for (name, frontend), record in zip(drafters.items(), records, strict=True):
        head = frontend.pair.draft.head
        small, block = (frontend.pair.draft.engine, None) if head is None else (head.engine, head.head.block)
        alpha = statistics.fmean(record.overlaps)
        c = statistics.median(record.seconds or record.first_seconds) / target_pass
        prefill = max(0.0, statistics.fmean(record.first_seconds) / target_pass - c)
        c_operations = 0.0 if small is None else small.pass_weights / frontend.engine.pass_weights
        c_operations *= block.rows if block else 1
        gives_ids = frontend.pair.draft.function is not None and not record.gave_q
        reach = record.reach(block.slots if block else MAX_GAMMA) if head or gives_ids else []
        one_pass = block is not None or gives_ids
        formula = predict(alpha, c, c_operations, [1.0] * len(costs), reach=reach, one_pass=one_pass)
        machine = predict(alpha, c, c_operations, costs, lengths, prefill, reach, one_pass)
        verdicts.append(Verdict(name, alpha, c, c_operations, prefill, formula, machine, reach, one_pass))
        # A block, or the context, may end the curve early.
        timed = {min(gamma, len(machine.curve) - 1) for gamma in (machine.gamma, *gammas)} - {0}
        advance(len(cases) * (1 + len(gammas) - len(timed)))
        traced = settings | {"trace": True}
        for gamma in sorted(timed):
            chain: Settings = {"rule": "rejection", "draft_tokens": gamma}
            columns[_chain(name, gamma)] = own_columns(frontend, traced | chain, (), lend)[SPECULATIVE]
        columns[f"planned {name}"] = own_columns(frontend, traced, (), lend)[SPECULATIVE]

    timings = interleave(columns, cases, 1, advance)
    verdicts = [_with_runs(verdict, drafters[verdict.draft], timings) for verdict in verdicts]
    plain = pool(timings[PLAIN], timings[PLAIN])
    return Analysis(len(target_seconds), plain.decode_tokens_per_second, costs, verdicts)


def _chain(name: str, gamma: int) -> str:
    return f"chain of {gamma} by {name}"


def _with_runs(verdict: Verdict, frontend: Frontend, timings: Timings) -> Verdict:
    def rounds(*columns: str) -> list[Round]:
        return [each for column in columns for [timing] in timings[column] for each in timing.trace]

    name, sweep = verdict.draft, []
    tokens = predict(verdict.alpha, 0, 0, [1.0] * (MAX_GAMMA + 1), reach=verdict.reach).curve
    for gamma in range(1, MAX_GAMMA + 1):
        if timed := timings.get(_chain(name, gamma)):
            figures = pool(timed, timings[PLAIN])
            sweep.append(Run(gamma, figures.ratio, figures.tokens_per_pass, tokens[gamma]))
    best = next((run for run in sweep if run.gamma == verdict.machine.gamma), Run(0, 1.0, 1.0, 1.0))
    depths = acceptance(rounds(*(_chain(name, run.gamma) for run in sweep)), lambda token: token.depth)
    model = frontend.probe.drafter.model
    own = "function" if frontend.pair.draft.function else source_name(model) if model else "lookup"
    return replace(
        verdict,
        measured=best.speedup,
        measured_tokens_per_pass=best.tokens_per_pass,
        planned=pool(timings[f"planned {name}"], timings[PLAIN]).ratio,
        sweep=sweep,
        by_depth=[Depth(depth, each.tried, each.accepted) for depth, each in depths.items()],
        by_source=acceptance(rounds(f"planned {name}"), lambda token: token.source, ["lookup", own]),
    )
