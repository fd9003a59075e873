"""Several continuations of one prompt, scored as a tree over one prefill."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from forerun.decoding.memory import MAX_TREE_ROWS
from forerun.decoding.request import Stats
from forerun.decoding.sampling import log_softmax
from forerun.decoding.scoring import ScoreTree
from forerun.errors import ForerunError
from forerun.frontend.job import Job
from forerun.frontend.reply import Event, Reply, TokenLogprob, logprob_record


def score_each(jobs: Sequence[Job], run: Callable[[Job], Reply], *, trees: bool) -> list[list[TokenLogprob]]:
    """The records of each job, where all score one prompt. `trees` says whether the engine runs them.

    A tree holds only the first token of a continuation that it cannot hold whole, and the rest follows
    as a chain. One job runs at a time, so each finds the prompt in the prefix cache.
    """
    most = MAX_TREE_ROWS if trees else 1
    starts = [tuple(job.scored[: most if len(job.scored) <= most else 1]) for job in jobs]
    records: dict[tuple[int, ...], list[TokenLogprob]] = {}
    for tree in _packed(sorted(set(starts))):
        reply = run(replace(jobs[0], max_tokens=len(tree.edges), scored=(), score_tree=tree))
        records |= tree.by_continuation(reply.logprobs or [])
    found = [list(records[start]) for start in starts]
    for job, own in zip(jobs, found, strict=True):
        if rest := job.scored[len(own) :]:
            given = replace(job.input, prompt=[*job.input.prompt, job.scored[0]])
            own += run(replace(job, input=given, max_tokens=len(rest), scored=rest)).logprobs or []
    return found


def _packed(continuations: Sequence[tuple[int, ...]]) -> Iterator[ScoreTree]:
    """As few trees as their order allows."""
    group: list[tuple[int, ...]] = []
    rows: set[tuple[int, ...]] = set()
    for tokens in continuations:
        own = {tokens[:length] for length in range(len(tokens))}
        if len(rows | own) > MAX_TREE_ROWS:
            yield ScoreTree(group)
            group, rows = [], set()
        group.append(tokens)
        rows |= own
    yield ScoreTree(group)


class TreeRecords:
    """The listener of a `ScoreTree`. Its reply has only a record for each edge."""

    def __init__(
        self, job: Job, token_bytes: Callable[[int], bytes], send: Callable[[Event], object]
    ) -> None:
        self._job, self._token_bytes, self._send = job, token_bytes, send
        self._records: list[TokenLogprob] = []
        self._row: NDArray[np.float32] | None = None
        self._logprobs = np.empty(0)

    def token(self, token: int, logits: NDArray[np.float32], drafted: bool) -> bool:
        if logits is not self._row:  # A node's children share its row.
            self._row, self._logprobs = logits, log_softmax(logits)
        self._records.append(
            logprob_record(token, float(self._logprobs[token]), self._token_bytes(token), [])
        )
        return False

    def end(self, outcome: Stats | BaseException) -> None:
        if isinstance(outcome, BaseException):
            self._send(outcome)
        elif len(self._records) == self._job.max_tokens:
            self._send(Reply("", [], self._records, "length", self._job.options.seed, outcome))
        else:
            self._send(ForerunError("The model was closed before the scores were done; load it again."))
