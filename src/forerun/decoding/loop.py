"""The one decoding loop: each step advances every running request through one pass of the target."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from forerun.decoding.engine import Engine, Logits, Rows
from forerun.decoding.memory import Memory
from forerun.decoding.prefix import PrefixCache
from forerun.decoding.request import Request
from forerun.decoding.running import Running
from forerun.decoding.schedule import Schedule
from forerun.decoding.tree import ALONE, Crowd


@contextmanager
def _failing(run: Running) -> Iterator[None]:
    """An error ends just this request, and goes to whoever waits for it."""
    try:
        yield
    except BaseException as error:
        run.error, run.done = error, True


class Loop:
    """Any thread may `add` and read the counts; one thread at a time may `step`."""

    def __init__(
        self,
        engine: Engine,
        prefill_chunk: int | None = None,
        memory: Memory | None = None,
        drafters: Sequence[PrefixCache] = (),
    ) -> None:
        """The `drafters`' caches come under the limit too."""
        self.prefixes = PrefixCache(engine)
        self._engine = engine
        self._prefill_chunk = prefill_chunk or engine.traits.prefill_chunk
        self._schedule = Schedule(memory or Memory(), [self.prefixes, *drafters])
        self._shortest_first = False

    @property
    def waiting(self) -> int:
        return len(self._schedule.incoming) + len(self._schedule.waiting)

    @property
    def running(self) -> int:
        return len(self._schedule.running)

    @property
    def cache_bytes(self) -> int:
        return self._schedule.cache_bytes

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self.running)

    def add(self, request: Request) -> None:
        self._schedule.incoming.append(Running(request, self.prefixes))

    def step(self, *, cancel: bool = False) -> None:
        """One round for each running request. With `cancel`, end them instead."""
        self._retire(cancel)
        while run := self._schedule.overflow():
            with _failing(run):
                run.release()
        self._schedule.admit()
        batch = self._plan(self._share_reading())
        shared: dict[Running, Logits] = {}
        if len(batch) > 1 and self._engine.traits.shares_passes:
            # A pass that fails changes no cache. Run alone, only the request that caused it fails.
            with suppress(Exception):
                shared = dict(zip(batch, self._engine.run(list(batch.values())), strict=True))
        for run, rows in batch.items():
            with _failing(run):
                run.settle(shared[run] if shared else self._engine.run([rows])[0])
        self._retire(cancel)

    def _share_reading(self) -> dict[Running, int]:
        """The requests of this pass, each with the rows of its prompt that it reads.

        Passes take turns between the oldest prompt and the shortest, so that neither starves the other.
        """
        started = [run for run in self._schedule.running if run.started]
        # A prompt that others wait for counts as the shortest of them.
        lengths = {run: run.unread for run in started}
        for run in [run for run in self._schedule.running if not run.started]:
            if ahead := next(filter(run.follows, started), None):
                lengths[ahead] = min(lengths[ahead], run.unread)
                ahead.leads(run)
                continue
            with _failing(run):
                run.start(started)
                started.append(run)
                lengths[run] = run.unread
        self._schedule.trim()
        shares = {run: 0 for run in started if not run.unread}
        readers = [run for run in self._schedule.running if run.started and run.unread]
        left = min(
            self._prefill_chunk,
            self._engine.traits.prefill_chunk_beside_decoding if shares else self._prefill_chunk,
        )
        self._shortest_first = len(readers) > 1 and not self._shortest_first
        for run in sorted(readers, key=lengths.__getitem__) if self._shortest_first else readers:
            if left:
                shares[run] = min(run.stretch, left)
                left -= shares[run]
        return shares

    def _plan(self, shares: dict[Running, int]) -> dict[Running, Rows]:
        """Each sizes its tree beside the rows that the others bring now, or brought last time.

        Those that still read their prompts count too, since every guess delays them as well.
        """
        batch, reading = {}, sum(shares.values())
        for run, share in shares.items():
            others = [other.rows for other in self._schedule.running if other is not run]
            crowd = Crowd(len(others) + 1, sum(others), reading)
            with _failing(run):
                batch[run] = run.plan(share, crowd if self._engine.traits.shares_passes else ALONE)
        return batch

    def _retire(self, everyone: bool) -> None:
        if not (runs := self._schedule.withdrawn(everyone)):
            return
        for run in runs:
            with _failing(run):
                run.release()
        self._schedule.trim()
        for run in runs:
            # A stream or a traceback that outlives the model must not keep its weights alive.
            request, outcome = run.request, run.error or run.stats
            run.error = request.drafter = request.search = request.after = None
            request.ended = True
            request.listener.end(outcome)
