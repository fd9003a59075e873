"""The one decoding loop: each step advances every running request through one pass of the target."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from forerun.decoding.engine import Engine, Rows
from forerun.decoding.prefix import PrefixCache
from forerun.decoding.request import Request
from forerun.decoding.running import Running

MAX_RUNNING = 16


@contextmanager
def _failing(*runs: Running) -> Iterator[None]:
    """An error ends just these requests, and goes to whoever waits for them."""
    try:
        yield
    except BaseException as error:
        for run in runs:
            run.error, run.done = error, True


class Loop:
    """Any thread may `add`; one thread at a time may `step`."""

    def __init__(self, engine: Engine, prompt_rows: int | None = None) -> None:
        self.prefixes = PrefixCache(engine)
        self._engine = engine
        self._prompt_rows = prompt_rows or engine.traits.prompt_rows
        self._waiting: deque[Request] = deque()
        self._running: list[Running] = []

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running)

    def add(self, request: Request) -> None:
        self._waiting.append(request)

    def step(self, *, cancel: bool = False) -> None:
        """One round for each running request. With `cancel`, end them instead."""
        self._admit()
        batch: dict[Running, Rows] = {}
        prompt_rows = self._prompt_rows
        for run in self._running:
            run.done = cancel or run.request.cancelled
            if not run.done and (prompt_rows or not run.unread):
                with _failing(run):
                    batch[run] = run.plan(prompt_rows)
                    prompt_rows -= min(run.unread, prompt_rows)
        if batch:
            with _failing(*batch):
                for run, logits in zip(batch, self._engine.run(list(batch.values())), strict=True):
                    with _failing(run):
                        run.settle(logits)
        for run in [run for run in self._running if run.done]:
            self._retire(run)

    def _admit(self) -> None:
        while self._waiting and len(self._running) < MAX_RUNNING:
            request = self._waiting.popleft()
            try:
                self._running.append(Running(request, self.prefixes))
            except Exception as error:
                request.listener.end(error)

    def _retire(self, run: Running) -> None:
        self._running.remove(run)
        request = run.request
        with _failing(run):
            self.prefixes.give(run.cache, run.tokens, request.source)
            for helper in (request.drafter, request.search):
                if helper is not None:
                    helper.close()
        # A stream or a traceback that outlives the model must not keep its weights alive.
        outcome = run.error or run.stats
        run.error = request.drafter = request.search = None
        request.listener.end(outcome)
