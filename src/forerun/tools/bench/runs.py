"""Timing each column on each prompt, in turns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from time import perf_counter
from typing import NamedTuple

from forerun.decoding.engine import Engine, Output, Rows
from forerun.decoding.prefix import PrefixCache
from forerun.decoding.trace import Round
from forerun.drafting.costs import TimedEngine
from forerun.errors import blaming
from forerun.frontend.frontend import Frontend
from forerun.frontend.handle import Handle
from forerun.loaded import Draft
from forerun.settings.call import Settings
from forerun.tools.bench.prompts import Case

PLAIN, SPECULATIVE = "plain", "speculative"


@dataclass(frozen=True)
class Timing:
    """One reply. The fields with defaults are known only of our own."""

    text: str
    tokens: int
    first_seconds: float
    decode_seconds: float
    token_ids: Sequence[int] = ()
    passes: int = 0
    rows: int = 0
    target_seconds: float = 0.0
    drafter_seconds: float = 0.0
    trace: Sequence[Round] = ()


Column = Callable[[Case], Timing]
Timings = dict[str, list[list[Timing]]]
"""[column][case][repeat]"""


class _Write(NamedTuple):
    started: float
    seconds: float


class _Logged(TimedEngine):
    """The engine that writes a head's KV cache."""

    def __init__(self, engine: Engine, writes: list[_Write]) -> None:
        super().__init__(engine)
        self._writes = writes

    def run(self, batch: Sequence[Rows]) -> Sequence[Output]:
        started = perf_counter()
        outputs = super().run(batch)
        self._writes.append(_Write(started, perf_counter() - started))
        return outputs


def check_cases(frontend: Frontend, settings: Settings, cases: Sequence[Case]) -> None:
    """So that no run is lost to a bad line after it."""
    for case in cases:
        with blaming(f"Line {case.line} of the prompts"):
            frontend.prepare(case.prompt, settings | {"audio": case.audio})


def own_columns(
    frontend: Frontend,
    settings: Settings,
    cases: Sequence[Case],
    lend: Callable[[PrefixCache, Case], None] = lambda prefixes, case: None,
) -> dict[str, Column]:
    """Every reply starts from prefix caches that hold only what `lend` puts in the target's.

    Only the measured costs of passes carry over. The front end stays open.
    """
    check_cases(frontend, settings, cases)
    bare, pair, writes = frontend, frontend.pair, list[_Write]()
    if (head := pair.draft.head) is not None:
        # Even a plain request writes a head's KV cache, which is the drafter's work.
        bare = Frontend(replace(pair, draft=Draft("lookup")))
        head = replace(head, context=_Logged(head.context, writes))
        frontend = Frontend(replace(pair, draft=replace(pair.draft, head=head)))

    def busy(frontend: Frontend) -> tuple[float, float]:
        small = frontend.probe.drafter.model
        return frontend.probe.timed.busy_seconds, 0.0 if small is None else small.engine.busy_seconds

    def time(frontend: Frontend, case: Case, speculate: bool) -> Timing:
        frontend.probe.clear_prefix_caches()
        lend(frontend.probe.prefix_caches[0], case)
        writes.clear()
        before = busy(frontend)
        own: Settings = {"speculate": speculate, "prediction": case.prediction or settings.get("prediction")}
        own["audio"] = case.audio
        with Handle() as handle:
            jobs, submitted = frontend.prepare(case.prompt, settings | own), perf_counter()
            frontend.submit(jobs, handle)
            [reply] = handle.result()
        target, drafter = (now - then for now, then in zip(busy(frontend), before, strict=True))
        stats = reply.stats
        # A head's writes before the first token are part of the prefill, and of no round.
        early = sum(each.seconds for each in writes if each.started < submitted + stats.prompt_seconds)
        return Timing(
            reply.text,
            stats.new_tokens,
            stats.prompt_seconds,
            stats.decode_seconds,
            reply.token_ids,
            passes=stats.target_passes,
            rows=stats.target_passes + stats.drafted,
            target_seconds=max(0.0, target + early - stats.prompt_seconds),
            drafter_seconds=drafter + sum(each.seconds for each in writes) - early,
            trace=reply.trace or (),
        )

    return {PLAIN: lambda case: time(bare, case, False), SPECULATIVE: lambda case: time(frontend, case, True)}


def interleave(
    columns: Mapping[str, Column], cases: Sequence[Case], repeats: int, advance: Callable[[int], None]
) -> Timings:
    """The order of the columns turns with each prompt, so that a drifting machine favours none."""
    names = list(columns)
    timings: Timings = {name: [[] for _ in cases] for name in names}
    for repeat in range(repeats):
        for index, case in enumerate(cases):
            first = (repeat + index) % len(names)
            for name in names[first:] + names[:first]:
                timings[name][index].append(columns[name](case))
                advance(1)
    return timings
