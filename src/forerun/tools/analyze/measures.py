"""The inputs of the paper's formulas, measured: each drafter's alpha and c, and the cost of extra rows."""

import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from forerun.decoding import rules
from forerun.decoding.engine import Logits, Rows, chain_parents
from forerun.decoding.request import Request
from forerun.decoding.sampling import Sampler
from forerun.decoding.tree import ALONE, ROOT, Crowd, DraftTree
from forerun.drafting.small_model import SmallModel
from forerun.drafting.source import Source
from forerun.frontend.frontend import Frontend
from forerun.frontend.stream import Stream
from forerun.settings.call import Settings
from forerun.tools.bench.prompts import Case

_REPEATS = 5


@dataclass
class Record:
    """One drafter's, with an entry for each position of the target's replies."""

    overlaps: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)


class _Observer:
    """The drafter and the rule of a plain request. At each position it sets every q beside p."""

    def __init__(self, drafters: Sequence[Frontend], request: Request, records: Sequence[Record]) -> None:
        pairs = [frontend.speculation.sources(request, []) for frontend in drafters]
        self._sources: list[Source] = [lookup if model is None else model.source for lookup, model in pairs]
        self._records = records
        self._vocab_size = request.sampler.vocab_size
        self._guesses: list[NDArray[np.float64] | None] = []
        self._proposed = 0.0
        self.target_seconds: list[float] = []

    def propose(self, tokens: Sequence[int], depth: int, crowd: Crowd = ALONE) -> DraftTree:
        for source, record in zip(self._sources, self._records, strict=True):
            started = time.perf_counter()
            source.begin(tokens, DraftTree(tokens[-1]))
            self._guesses.append(self._q(source))
            record.seconds.append(time.perf_counter() - started)
        self._proposed = time.perf_counter()
        return DraftTree(tokens[-1])

    def rule(self, prefix: Sequence[int], tree: DraftTree, logits: Logits, sampler: Sampler) -> Iterator[int]:
        if self._guesses:
            p = sampler.distribution(logits.row(ROOT), prefix)
            self.target_seconds.append(time.perf_counter() - self._proposed)
            for q, record in zip(self._guesses, self._records, strict=True):
                record.overlaps.append(0.0 if q is None else min(1.0, float(np.minimum(p, q).sum())))
        self._guesses = []
        return rules.coupled(prefix, tree, logits, sampler)

    def close(self) -> None:
        for source in self._sources:
            source.close()

    def _q(self, source: Source) -> NDArray[np.float64] | None:
        if isinstance(source, SmallModel):
            return source.distribution(ROOT)
        [odds] = source.guess([ROOT])
        return np.eye(1, self._vocab_size, max(odds, key=odds.__getitem__)).ravel() if odds else None


def observe(
    drafters: Sequence[Frontend], settings: Settings, case: Case, records: Sequence[Record]
) -> list[float]:
    """Decode one prompt plainly, and add to each drafter's record. Gives the times of the target's passes."""
    frontend = drafters[0]
    request, builder = frontend.prepare(case.prompt, settings | {"audio": case.audio, "speculate": False})
    observer = _Observer(drafters, request, records)
    request.drafter, request.rule = observer, observer.rule
    with Stream(request, builder, frontend) as stream:
        frontend.runner.submit([request])
        for _ in stream:
            pass
    for each in drafters:
        each.forget()
    return observer.target_seconds


def row_costs(frontend: Frontend, case: Case, most: int) -> list[float]:
    """The target's pass over 1 to `most` rows after this prompt, or as many as fit, in passes of one row."""
    engine, (request, _) = frontend.engine, frontend.prepare(case.prompt, {"audio": case.audio})
    cache, prompt = engine.open(request.encoder_input), request.prompt
    while unread := prompt[cache.length :][: engine.traits.prefill_chunk]:
        engine.run([Rows(cache, unread, chain_parents(len(unread)), 0)])
        cache.keep(range(len(unread)))

    def seconds(rows: int) -> float:
        # Tokens differ, since a mixture of experts is cheaper for equal ones.
        tokens = [prompt[-1 - row % len(prompt)] for row in range(rows)]
        started = time.perf_counter()
        engine.run([Rows(cache, tokens, chain_parents(rows), rows)])
        cache.keep([])
        return time.perf_counter() - started

    counts = range(1, min(most, engine.context_length - len(prompt)) + 1)
    rounds = [[seconds(rows) for rows in counts] for _ in range(_REPEATS)]
    medians = [statistics.median(each) for each in zip(*rounds, strict=True)]
    return [median / medians[0] for median in medians]
