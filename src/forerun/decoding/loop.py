"""The one decoding loop. Plain decoding is the tree that holds only its root."""

import time

from forerun.decoding.commit import commit, trace
from forerun.decoding.disk.cache import DiskCache
from forerun.decoding.draft import draft
from forerun.decoding.drafter import Drafter
from forerun.decoding.encode import encode
from forerun.decoding.engine import Engine
from forerun.decoding.forward import forward
from forerun.decoding.memory import Memory
from forerun.decoding.request import Request
from forerun.decoding.scheduler import Scheduler
from forerun.decoding.sequence import SequenceState, each
from forerun.decoding.verify import verify


class Loop:
    """Any thread may `add`, and read the scheduler's `load`. One thread at a time may do the rest."""

    def __init__(
        self,
        target: Engine,
        drafter: Drafter | None = None,
        memory: Memory | None = None,
        prefill_chunk: int | None = None,
        disk: DiskCache | None = None,
    ) -> None:
        self._target, self._drafter = target, drafter
        self.scheduler = Scheduler(target, drafter, memory or Memory(), prefill_chunk, disk)

    def add(self, request: Request) -> SequenceState:
        self.scheduler.queue.put(sequence := SequenceState(request))
        return sequence

    def step(self) -> None:
        """One round for the whole batch. A sequence that fails in one stage is left out of the next."""
        target, drafter = self._target, self._drafter
        batch = self.scheduler.schedule()  # each sequence, with the tokens that it prefills
        started = time.perf_counter()
        trees = draft(drafter, batch, self.scheduler.load.running)  # for each sequence that needs logits
        drafted = time.perf_counter()
        outputs = forward(target, batch, trees)  # one pass over all chunks and trees
        verdicts = each(outputs, lambda it: verify(it, trees.get(it), outputs[it]))
        seconds = drafted - started, time.perf_counter() - drafted
        each(verdicts, lambda it: trace(it, trees.get(it), verdicts[it], *seconds))
        each(verdicts, lambda it: commit(it, batch[it], verdicts[it]))
        self.scheduler.store(batch)
        encode(target, self.scheduler.encoder_chunks())  # of the sequences that cannot join a batch yet
        self.scheduler.retire()
