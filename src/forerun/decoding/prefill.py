"""Chunked prefill: which KV cache a sequence starts from, and which sequences get a pass's prefill rows."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

from forerun.decoding.engine import KVCache
from forerun.decoding.prefix import Entry, Prefix, PrefixCache
from forerun.decoding.privacy import message_edges
from forerun.decoding.queue import group_of
from forerun.decoding.sequence import SequenceState, each

_WORTH_SHARING = 16  # tokens, for which a sequence waits a pass rather than prefilling them too
_TURN_OPENING = 16  # a prompt's last tokens, which a chat's next turn may spell otherwise
_QUESTION = 96  # tokens, which may follow a text that other prompts ask about too
_WORTH_A_FORK = 128  # tokens, for a fork that may never be used


@dataclass
class _ForkPoints:
    """A windowed or recurrent KV cache forks only near its end, so it leaves forks on its way."""

    inherited: int  # up to here the prefix cache has it already
    branches: set[int]  # where other prompts part from this one
    likely: set[int]  # where later ones may. No chunk is cut short for these

    @classmethod
    def of(cls, sequence: SequenceState, shared: int) -> Self:
        """A later prompt may share the first message, all but the last, or all but the end of the last."""
        request, root = sequence.request, sequence.root
        turn_ends = request.privacy.turn_ends if request.privacy else request.end_tokens
        edges = message_edges(request.prompt, turn_ends)[:-1]
        openings = (*edges[-1:], root - max(root // 8, _QUESTION))
        likely = {point for point in openings if point >= sequence.cached + _WORTH_A_FORK}
        return cls(sequence.cached, {shared, *edges[:1]}, {*likely, root - _TURN_OPENING})


class _Turns:
    """Passes take turns between the oldest prompt and the shortest, so that neither starves the other."""

    def __init__(self) -> None:
        self._shortest_first = False

    def share(
        self, room: int, wanted: Mapping[SequenceState, int], urgency: Mapping[SequenceState, int]
    ) -> dict[SequenceState, int]:
        self._shortest_first = len(wanted) > 1 and not self._shortest_first
        shares = {}
        for sequence in sorted(wanted, key=urgency.__getitem__) if self._shortest_first else wanted:
            if room:
                shares[sequence] = min(wanted[sequence], room)
                room -= shares[sequence]
        return shares


class Prefills:
    def __init__(self, prefixes: PrefixCache, chunk: int) -> None:
        self._prefixes, self._traits, self._chunk = prefixes, prefixes.engine.traits, chunk
        self._forks: dict[SequenceState, _ForkPoints] = {}
        self._prefill_turns, self._encoder_turns = _Turns(), _Turns()

    def start(
        self, running: Sequence[SequenceState], paused: Sequence[SequenceState]
    ) -> dict[SequenceState, int]:
        """Gives a KV cache to each that lacks one, unless another is about to prefill its opening.

        The result has all that hold one, with their urgency: the fewest tokens that one of them, or a
        sequence that waits for it, has to prefill. The `paused` lend what they hold, but none waits for them.
        """
        left = {sequence: sequence.to_prefill for sequence in running if sequence.kv_cache is not None}
        for sequence in [sequence for sequence in running if sequence not in left]:
            if leader := next((other for other in left if _shares_next_chunk(sequence, other)), None):
                left[leader] = min(left[leader], sequence.to_prefill)
                leader.lends_prefill |= _are_samples(sequence, leader)
                if leader in self._forks:
                    self._forks[leader].branches.add(
                        min(leader.prefix().lends(sequence.prefix()), sequence.root)
                    )
            else:
                left |= each([sequence], partial(self._take_cache, others=[*left, *paused]))
        return left

    def chunks(self, urgency: dict[SequenceState, int]) -> dict[SequenceState, int]:
        """The sequences of the next pass, each with the tokens that it prefills."""
        batch = {sequence: 0 for sequence in urgency if not sequence.to_prefill}
        waiting = {sequence: self._until_branch(sequence) for sequence in urgency if sequence.to_prefill}
        batch |= self._prefill_turns.share(self._room(bool(batch)), waiting, urgency)
        return each(batch, lambda sequence: self._leave_fork(sequence, batch[sequence]))

    def encoder_chunks(self, running: Sequence[SequenceState]) -> dict[SequenceState, int]:
        waiting = {sequence: rows for sequence in running if (rows := sequence.unencoded)}
        decoding = any(sequence.kv_cache is not None and sequence not in waiting for sequence in running)
        return self._encoder_turns.share(self._room(decoding), waiting, waiting)

    def release(self, sequence: SequenceState) -> None:
        """Hand its KV cache to the prefix cache."""
        kv_cache, sequence.kv_cache = sequence.kv_cache, None
        self._forks.pop(sequence, None)
        if kv_cache is None:
            return
        if sequence.request.search is not None:
            sequence.request.search.drop_rows()
            kv_cache.keep([])
            kv_cache = _cut(kv_cache, kv_cache.length)  # without the memory of the beams' rows
        if sequence.done and sequence.request.encoder_input is not None:
            # No later prompt starts with its reply, so only the encoding and the prompt are worth keeping.
            kv_cache = _cut(kv_cache, min(kv_cache.length, len(sequence.request.prompt) - 1))
        self._prefixes.give(kv_cache, sequence.prefix())

    def _room(self, beside_decoding: bool) -> int:
        return (
            min(self._chunk, self._traits.prefill_chunk_beside_decoding) if beside_decoding else self._chunk
        )

    def _take_cache(self, sequence: SequenceState, others: Sequence[SequenceState]) -> int:
        request, now = sequence.request, time.perf_counter()
        wanted = Prefix.of(sequence.tokens[: sequence.root + 1], request.encoder_input, request.privacy)
        live = [Entry(other.kv_cache, other.prefix()) for other in others if other.kv_cache is not None]
        sequence.kv_cache = self._prefixes.take(wanted, live)
        if self._traits.forgets:
            self._forks[sequence] = _ForkPoints.of(sequence, self._prefixes.shared(wanted))
        if not sequence.started:
            sequence.started, sequence.started_at = True, now
            cached = sequence.cached
            if request.encoder_input and request.encoder_input.tokens:
                cached = 0 if sequence.unencoded else len(request.encoder_input.tokens)
            sequence.stats = replace(sequence.stats, cached_tokens=cached)
        return sequence.to_prefill

    def _until_branch(self, sequence: SequenceState) -> int:
        branches = self._forks[sequence].branches if sequence in self._forks else ()
        ahead = [branch - sequence.cached for branch in branches]
        return min([sequence.to_prefill, *(tokens for tokens in ahead if tokens >= _WORTH_SHARING)])

    def _leave_fork(self, sequence: SequenceState, chunk: int) -> int:
        """If the next pass goes past a fork point. Gives the chunk back."""
        points, kv_cache = self._forks.get(sequence), sequence.kv_cache
        if points and kv_cache and kv_cache.length > points.inherited and (chunk or not sequence.search):
            end = kv_cache.length + chunk + (chunk == sequence.to_prefill)
            if any(kv_cache.length <= point < end for point in points.branches | points.likely):
                self._prefixes.give(kv_cache.fork(kv_cache.length), sequence.prefix())
        return chunk


def _cut(kv_cache: KVCache, length: int) -> KVCache:
    forked = kv_cache.fork(length)
    kv_cache.close()
    return forked


def _are_samples(one: SequenceState, other: SequenceState) -> bool:
    return group_of(one) == group_of(other) and one.tokens == other.tokens


def _shares_next_chunk(sequence: SequenceState, leader: SequenceState) -> bool:
    if leader.unencoded:
        same = leader.request.encoder_input == sequence.request.encoder_input
        return same and leader.prefix().is_beside(sequence.prefix())
    # The samples of one prompt share even a short one, since there may be many.
    end = leader.cached + (1 if _are_samples(sequence, leader) else _WORTH_SHARING)
    return (
        end <= min(sequence.root, leader.root)
        and leader.tokens[:end] == sequence.tokens[:end]
        and leader.prefix().lends(sequence.prefix()) >= end
    )
