"""The inputs of the paper's formulas, measured: each drafter's alpha and c, and the cost of extra rows."""

import itertools
import math
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from operator import mul
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from forerun.decoding import rules
from forerun.decoding.engine import Engine, Logits
from forerun.decoding.loop import Loop
from forerun.decoding.prefix import PrefixCache
from forerun.decoding.sampling import Sampler
from forerun.decoding.sequence import SequenceState
from forerun.decoding.tree import ROOT, DraftTree
from forerun.drafting.answers import DraftFunction
from forerun.drafting.draft_model import DraftModel
from forerun.drafting.function import Function
from forerun.drafting.lookup import Lookup
from forerun.drafting.shared_passes import SharedPasses
from forerun.drafting.source import Odds, likeliest
from forerun.frontend.frontend import Frontend
from forerun.frontend.reply import Event
from forerun.settings.call import Settings
from forerun.tools.analyze.encoder_passes import EncoderPasses
from forerun.tools.bench.passes import median_seconds, prefill, run_pass
from forerun.tools.bench.prompts import Case

MAX_GAMMA = 12
_Q: TypeAlias = NDArray[np.float64] | None


@dataclass
class Record:
    """One drafter's, over the positions of the target's replies.

    The time at a reply's first position includes the drafter's prefill, its encoder's too, so it is apart.
    """

    overlaps: list[float] = field(default_factory=list)
    first_seconds: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    gave_q: bool = False  # a function did, and so it is called for each draft token
    # For each depth of a head's or a function's chains: how many got that far, and how many got further.
    tried: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))
    accepted: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))

    def reach(self, most: int) -> list[float]:
        """The chances that a round accepts at least 1, 2, ... `most` draft tokens."""
        return list(itertools.accumulate((self.accepted[i] / (self.tried[i] or 1) for i in range(most)), mul))


class _Choice(NamedTuple):
    token: int
    chance: float  # the target's p


class _Observer:
    """The drafts and the rule of a plain request. At each position it sets every q beside p."""

    def __init__(
        self, records: Mapping[Frontend, Record], sequence: SequenceState, reply: dict[int, _Choice]
    ) -> None:
        """It fills `reply`, by position. A head or a function needs that from an earlier run."""
        self._sequence, self._records, self._reply = sequence, records, reply
        encoder_input = sequence.request.encoder_input
        self._lookup = Lookup((), encoder_input.tokens if encoder_input else ())
        self._drafted: list[_Q] = []
        self._drafted_at: float | None = None
        self.target_seconds: list[float] = []

    def draft(self, tokens: Sequence[int], depth: int) -> DraftTree:
        for frontend, record in self._records.items():
            started, chain = time.perf_counter(), DraftTree(tokens[-1])
            if (function := frontend.pair.draft.function) is not None:
                qs = self._called(function, chain, record)
            elif (model := frontend.probe.drafter.model) is not None:
                qs = self._qs(model, chain)
            else:
                qs = self._looked_up(chain)
            self._drafted.append(q := next(qs))
            seconds = record.seconds if self.target_seconds else record.first_seconds
            seconds.append(time.perf_counter() - started)
            if _is_followed(frontend) and not record.gave_q:
                self._follow(itertools.chain([q], qs), record)
        self._drafted_at = time.perf_counter()
        return DraftTree(tokens[-1])

    def rule(self, prefix: Sequence[int], tree: DraftTree, logits: Logits, sampler: Sampler) -> Iterator[int]:
        chosen = rules.coupled(prefix, tree, logits, sampler)
        if self._drafted_at is not None:
            p = sampler.distribution(logits.row(ROOT), prefix)
            self.target_seconds.append(time.perf_counter() - self._drafted_at)
            for q, record in zip(self._drafted, self._records.values(), strict=True):
                record.overlaps.append(0.0 if q is None else min(1.0, float(np.minimum(p, q).sum())))
            [token] = chosen
            self._reply[len(prefix)], chosen = _Choice(token, float(p[token])), iter([token])
        self._drafted, self._drafted_at = [], None
        return chosen

    def _qs(self, model: DraftModel, chain: DraftTree) -> Iterator[_Q]:
        sequence, passes = self._sequence, SharedPasses(model.engine)
        round_ = model.begin(sequence, sequence.tokens, chain, math.inf)
        for node in self._along_reply(chain):
            passes.start(sequence, round_.expand([node]))
            passes.finish([sequence])
            yield round_.distribution(node)

    def _called(self, function: DraftFunction, chain: DraftTree, record: Record) -> Iterator[_Q]:
        source = Function(function, self._sequence.request.sampler)
        source.begin(self._sequence.tokens, chain)
        for node in self._along_reply(chain):
            q = source.distribution(node)
            record.gave_q |= q is not None
            yield self._certain(source.odds(node)) if q is None else q

    def _along_reply(self, chain: DraftTree) -> Iterator[int]:
        """The root, and then a new node for each of the reply's next tokens."""
        for node in range(MAX_GAMMA):
            yield node
            if (position := len(self._sequence.tokens) + node) + 1 not in self._reply:
                return
            chain.add(node, self._reply[position].token)

    def _follow(self, qs: Iterator[_Q], record: Record) -> None:
        """A head gets less accurate with the depth, and a function's ids end. No single alpha tells that.

        Under Algorithm 1, a token of the reply was an accepted draft token with the chance min(1, q / p).
        """
        alive = 1.0
        for depth, q in enumerate(qs):
            token, p = self._reply[len(self._sequence.tokens) + depth]
            record.tried[depth] += alive
            alive *= 0.0 if q is None else min(1.0, float(q[token]) / p)
            record.accepted[depth] += alive
            if not alive:
                break

    def _looked_up(self, root: DraftTree) -> Iterator[_Q]:
        self._lookup.begin(self._sequence.tokens, root)
        yield self._certain(self._lookup.odds(ROOT))

    def _certain(self, odds: Odds) -> _Q:
        size = self._sequence.request.sampler.vocab_size
        return np.eye(1, size, likeliest(odds)).ravel() if odds else None


def _is_followed(frontend: Frontend) -> bool:
    return frontend.pair.draft.head is not None or frontend.pair.draft.function is not None


def observe(
    drafters: Sequence[Frontend],
    settings: Settings,
    case: Case,
    records: Sequence[Record],
    encoder_passes: EncoderPasses,
) -> tuple[list[float], int]:
    """Decode one prompt plainly, and add to each drafter's record.

    Gives the times of the target's passes that had drafts, and the count of the tokens after the first.
    """
    [job] = drafters[0].prepare(case.prompt, settings | {"audio": case.audio, "speculate": False})
    everyone, reply = dict(zip(drafters, records, strict=True)), dict[int, _Choice]()

    def decode(engine: Engine, frontends: Sequence[Frontend]) -> tuple[list[float], int]:
        events: list[Event] = []
        request, loop = drafters[0].probe.request(job, events.append), Loop(engine)
        encoder_passes.lend(loop.scheduler.prefix_caches[0], case)
        observer = _Observer({it: everyone[it] for it in frontends}, sequence := loop.add(request), reply)
        request.draft, request.rule = observer.draft, observer.rule
        while not request.ended:
            loop.step()
        for frontend in frontends:
            frontend.probe.drafter.release(sequence)
            frontend.probe.clear_prefix_caches()
        if isinstance(events[-1], BaseException):
            raise events[-1]
        return observer.target_seconds, max(0, sequence.stats.new_tokens - 1)

    found = decode(drafters[0].engine, [frontend for frontend in drafters if not _is_followed(frontend)])
    # A head's KV cache rides along with the target's, so each gets a run of the same reply to itself.
    for frontend in filter(_is_followed, drafters):
        decode(frontend.probe.engine, [frontend])
    return found


def row_costs(frontend: Frontend, case: Case, most: int, prefixes: PrefixCache) -> list[float]:
    """The target's pass over 1 to `most` rows after this prompt, or as many as fit, in passes of one row."""
    engine, [job] = frontend.engine, frontend.prepare(case.prompt, {"audio": case.audio})
    prompt = job.input.prompt
    kv_cache = prefill(engine, prompt, job.input.encoder_input, prefixes)
    # Tokens differ, since a mixture of experts is cheaper for equal ones.
    tokens = [prompt[-1 - row % len(prompt)] for row in range(most)]
    counts = range(1, min(most, engine.context_length - len(prompt)) + 1)
    seconds = median_seconds({rows: partial(run_pass, engine, kv_cache, tokens[:rows]) for rows in counts})
    return [seconds[rows] / seconds[1] for rows in counts]
