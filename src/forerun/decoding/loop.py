"""The one decoding loop: each step advances every running request through one pass of the target."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from forerun.decoding.engine import Cache, Engine, Logits, Rows, chain_parents
from forerun.decoding.prefix import PrefixCache
from forerun.decoding.request import Request, Stats
from forerun.decoding.tree import ROOT, Tree

# Enough rows to hide the reading of the weights behind arithmetic, and few enough that
# a cancelled request and the replies beside a long prompt wait little.
PROMPT_ROWS = 72
MAX_RUNNING = 16


class _Running:
    """A request with its cache. Between steps the cache lacks only tokens that no row has run."""

    def __init__(self, request: Request, cache: Cache) -> None:
        self.request = request
        self.cache = cache
        self.tokens = list(request.prompt)
        self.stats = Stats(prompt_tokens=len(self.tokens), cached_tokens=cache.length)
        self.done = False
        self.error: BaseException | None = None
        self._tree: Tree | None = None
        self._lead = 0
        self._started = time.perf_counter()

    @property
    def unread(self) -> int:
        """The tokens before the root that the cache lacks."""
        return len(self.tokens) - 1 - self.cache.length

    def plan(self, prompt_rows: int) -> Rows:
        """This step's rows: a lead of unread prompt and, if that reaches the root, a tree."""
        self._lead = min(self.unread, prompt_rows)
        tokens = self.tokens[self.cache.length : self.cache.length + self._lead]
        parents = chain_parents(self._lead)
        self._tree = self._guess() if self._lead == self.unread else None
        if self._tree is None:
            return Rows(self.cache, tokens, parents, 0)
        parents += [self._lead + parent for parent in self._tree.parents]
        return Rows(self.cache, tokens + self._tree.tokens, parents, len(self._tree))

    def settle(self, logits: Logits) -> None:
        """Hand out the tokens that the pass has proved, and keep their rows."""
        path = [] if self._tree is None else self._verify(self._tree, logits)
        self.cache.keep([*range(self._lead), *(self._lead + node for node in path)])

    def _guess(self) -> Tree:
        depth = self.request.max_tokens - self.stats.new_tokens - 1
        # The first token never waits for a drafter to read the prompt.
        if self.request.drafter is None or self.stats.new_tokens == 0 or depth == 0:
            return Tree(self.tokens[-1])
        return self.request.drafter.propose(self.tokens, depth)

    def _verify(self, tree: Tree, logits: Logits) -> list[int]:
        request, stats = self.request, self.stats
        path: list[int] = []
        node: int | None = ROOT
        accepted = 0
        for token in request.rule(tuple(self.tokens), tree, logits, request.sampler):
            assert node is not None, "a rule went on past the end of its tree"
            path.append(node)
            row, node = logits.row(node), tree.children[node].get(token)
            accepted += node is not None
            self.tokens.append(token)
            stop = request.listener.token(token, row, node is not None)
            self.done = stop or stats.new_tokens + len(path) == request.max_tokens
            if self.done:
                break
        elapsed = time.perf_counter() - self._started
        if stats.new_tokens == 0:
            stats = replace(stats, prompt_seconds=elapsed, target_passes=-1)
        self.stats = replace(
            stats,
            new_tokens=stats.new_tokens + len(path),
            target_passes=stats.target_passes + 1,
            drafted=stats.drafted + len(tree) - 1,
            accepted=stats.accepted + accepted,
            decode_seconds=elapsed - stats.prompt_seconds,
        )
        return path


@contextmanager
def _failing(*runs: _Running) -> Iterator[None]:
    """An error ends just these requests, and goes to whoever waits for them."""
    try:
        yield
    except BaseException as error:
        for run in runs:
            run.error, run.done = error, True


class Loop:
    """Any thread may `add`; one thread at a time may `step`."""

    def __init__(self, engine: Engine, prompt_rows: int = PROMPT_ROWS) -> None:
        self.prefixes = PrefixCache(engine)
        self._engine = engine
        self._prompt_rows = prompt_rows
        self._waiting: deque[Request] = deque()
        self._running: list[_Running] = []

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running)

    def add(self, request: Request) -> None:
        self._waiting.append(request)

    def step(self, *, cancel: bool = False) -> None:
        """One round for each running request. With `cancel`, end them instead."""
        self._admit()
        batch: dict[_Running, Rows] = {}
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
                self._running.append(_Running(request, self.prefixes.take(request.prompt)))
            except Exception as error:
                request.listener.end(error)

    def _retire(self, run: _Running) -> None:
        self._running.remove(run)
        with _failing(run):
            self.prefixes.give(run.cache, run.tokens)
            if run.request.drafter is not None:
                run.request.drafter.close()
        # A stream or a traceback that outlives the model must not keep its weights alive.
        outcome, run.error, run.request.drafter = run.error or run.stats, None, None
        run.request.listener.end(outcome)
