"""The schedule stage: which sequences run, within the limit on the KV caches' memory.

No sequence reserves memory for tokens that it may never make. One that is preempted leaves its KV cache in
the prefix cache, and later prefills whatever that has dropped. Neither changes a token.
"""

from collections import Counter
from collections.abc import Mapping
from itertools import chain, islice
from typing import NamedTuple

from forerun.decoding.disk.cache import DiskCache
from forerun.decoding.drafter import Drafter
from forerun.decoding.engine import Engine
from forerun.decoding.memory import MAX_TREE_ROWS, PAGE, Memory, slots
from forerun.decoding.prefill import Prefills
from forerun.decoding.prefix import PrefixCache
from forerun.decoding.queue import Queue, can_run, group_of, is_over
from forerun.decoding.sequence import SequenceState, each

_WATCHED = 512  # a step looks no further down the queue for cancelled requests
_PREFIX_SHARE = 3  # the prefix caches take at most a third of the limit
# A row of logits takes up to a megabyte, outside the limit. Past so many rows, only a few sequences run.
_MANY_LOGITS, _FEW = 512, 16


class Load(NamedTuple):
    waiting: int
    running: int
    kv_cache_bytes: int  # an upper bound, with the prefix caches


class Scheduler:
    def __init__(
        self,
        target: Engine,
        drafter: Drafter | None,
        memory: Memory,
        chunk: int | None,
        disk: DiskCache | None,
    ) -> None:
        self.queue = Queue()
        own = PrefixCache(target, disk.writer.put if disk else None)
        self.prefix_caches = [own, *(drafter.prefix_caches if drafter else ())]
        self._traits, self._drafter, self._memory, self._disk = target.traits, drafter, memory, disk
        self._prefills = Prefills(self.prefix_caches[0], chunk or target.traits.prefill_chunk)
        self._running: list[SequenceState] = []  # the oldest first
        self._bytes = 0

    @property
    def load(self) -> Load:
        return Load(len(self.queue), len(self._running), self._bytes)

    @property
    def busy(self) -> bool:
        """Whether a step has anything to do. Paused requests alone leave it nothing."""
        return any(map(can_run, chain(self._running, self.queue)))

    def schedule(self) -> dict[SequenceState, int]:
        """The next pass's sequences, each with the tokens that it prefills."""
        self.retire()
        while len(self._running) > 1 and self._needed(self._running) > self._memory.limit:
            self._preempt(self._least_entitled())
        self._admit()
        urgency = self._prefills.start(self._active(), [it for it in self._running if it.request.paused])
        self._trim()
        reading = self._disk.restores.waiting(urgency) if self._disk else ()
        return self._prefills.chunks(
            {
                it: urgency[it]
                for it in self._running
                if it in urgency and not it.unencoded and it not in reading
            }
        )

    def store(self, batch: Mapping[SequenceState, int]) -> None:
        """What a pass has prefilled goes to the disk now, since the process may not see the reply's end."""
        if disk := self._disk:
            each([it for it in batch if not it.error], lambda it: disk.writer.prefilled(it, batch[it]))

    def encoder_chunks(self) -> dict[SequenceState, int]:
        """The sequences of the encoder's next pass, each with its rows."""
        return self._prefills.encoder_chunks(self._active())

    def retire(self, *, everyone: bool = False) -> None:
        """End the sequences that are done or cancelled, or else `everyone`."""
        while ended := [
            it for it in (*self._running, *islice(self.queue, _WATCHED)) if everyone or is_over(it)
        ]:
            for sequence in ended:
                (self._running if sequence in self._running else self.queue).remove(sequence)
                self._release(sequence, ends=True)
            self._trim()
            for sequence in ended:
                # A stream or a traceback that outlives the model must not keep its weights alive.
                request, outcome = sequence.request, sequence.error or sequence.stats
                sequence.error = request.draft = request.search = request.after = request.successors = None
                request.choices, request.ended = None, True
                request.listener.end(outcome)

    def _active(self) -> list[SequenceState]:
        return [it for it in self._running if not it.request.paused and not is_over(it)]

    def _admit(self) -> None:
        """The group with the fewest places goes next. It may take one from a paused or a larger group."""
        while sequence := self.queue.next(places := Counter(map(group_of, self._running))):
            if self._running and not self._has_room_for(sequence):
                other = self._least_entitled()
                if not other.request.paused and places[group_of(other)] < places[group_of(sequence)] + 2:
                    return
                self._preempt(other)
            else:
                self.queue.remove(sequence)
                self._running.append(sequence)
                each([sequence], self._queue_successors)

    def _queue_successors(self, sequence: SequenceState) -> None:
        make, sequence.request.successors = sequence.request.successors, None
        for request in make() if make else ():
            self.queue.put(SequenceState(request))

    def _has_room_for(self, sequence: SequenceState) -> bool:
        """With a page for each to grow into."""
        together = [*self._running, sequence]
        logits = sum(it.request.held_logits for it in together)
        places = self._traits.max_running if logits <= _MANY_LOGITS else min(self._traits.max_running, _FEW)
        return len(together) <= places and self._needed(together, PAGE) <= self._memory.limit

    def _least_entitled(self) -> SequenceState:
        """A paused one, or else the youngest of the group with the most places."""
        places = Counter(map(group_of, self._running))
        return max(reversed(self._running), key=lambda it: (it.request.paused, places[group_of(it)]))

    def _preempt(self, sequence: SequenceState) -> None:
        self._running.remove(sequence)
        self.queue.put_back(sequence)
        self._release(sequence, ends=False)

    def _release(self, sequence: SequenceState, *, ends: bool) -> None:
        # A cancelled reply is not done as the prefix cache sees it: where it was cut is no message's edge.
        each([sequence], self._prefills.release)
        sequence.done |= ends
        if self._disk is not None:
            self._disk.restores.release(sequence)
        if self._drafter is not None:
            each([sequence], self._drafter.release)

    def _needed(self, sequences: list[SequenceState], spare: int = 0) -> int:
        """The most bytes that their KV caches can take after the next pass, with `spare` slots each."""
        total = 0
        for sequence in sequences:
            request = sequence.request
            rows = max(MAX_TREE_ROWS, request.search.most_rows if request.search else 0)
            length = max(len(sequence.tokens), sequence.cached) + rows + spare
            uncommitted = max(rows, self._traits.prefill_chunk if sequence.to_prefill else 0)
            total += self._memory.cost(slots(length, request.encoder_input, self._traits), uncommitted)
        return total

    def _trim(self) -> None:
        """The prefix caches get the memory that the running sequences leave."""
        needed, memory = self._needed(self._running), self._memory
        for prefixes in self.prefix_caches:
            prefixes.trim(memory, memory.limit - needed, memory.limit // _PREFIX_SHARE)
        if self._disk is not None:  # What waits to be written shares its pages with the newest entries.
            self._disk.writer.trim(memory, self._traits, memory.limit - needed)
        self._bytes = needed + max(prefixes.held(memory) for prefixes in self.prefix_caches)
