"""One request's share of each pass: its prompt, then a tree of guesses or its beams."""

import time
from dataclasses import replace

from forerun.decoding.beam import BeamSearch
from forerun.decoding.engine import Logits, Rows, chain_parents
from forerun.decoding.prefix import PrefixCache
from forerun.decoding.request import Request, Stats
from forerun.decoding.tree import ROOT, Tree


class Running:
    """A request with its cache. Between steps the cache lacks only tokens that no row has run."""

    def __init__(self, request: Request, prefixes: PrefixCache) -> None:
        self._started = time.perf_counter()
        self.request = request
        self.tokens = list(request.prompt)
        self._blank = request.blank
        self.cache = prefixes.take(self.tokens[: self._root + 1], request.source)
        prompt = request.source and request.source.tokens
        self.stats = Stats(prompt_tokens=len(prompt or self.tokens), cached_tokens=self.cache.length)
        self.done = False
        self.error: BaseException | None = None
        self._tree: Tree | None = None
        self._search: BeamSearch | None = None
        self._lead = 0
        self._passes = 0

    @property
    def unread(self) -> int:
        """The tokens before the root that the cache lacks."""
        return 0 if self._search else self._root - self.cache.length

    @property
    def _root(self) -> int:
        """The place of the token whose logits are needed next."""
        return (len(self.tokens) if self._blank is None else self._blank.place) - 1

    def plan(self, prompt_rows: int) -> Rows:
        """This step's rows: a lead of unread prompt and, if that reaches the root, a tree."""
        if self.request.search is not None and self._blank is None and not self.unread:
            self._search = self.request.search
            return self._search.plan(self.cache, self.tokens)
        self._lead = min(self.unread, prompt_rows)
        tokens = self.tokens[self.cache.length : self.cache.length + self._lead]
        parents = chain_parents(self._lead)
        reaches = self._lead == self.unread and (self.request.search is None or self._blank is not None)
        self._tree = self._guess() if reaches else None
        if self._tree is None:
            return Rows(self.cache, tokens, parents, 0)
        parents += [self._lead + parent for parent in self._tree.parents]
        return Rows(self.cache, tokens + self._tree.tokens, parents, len(self._tree))

    def settle(self, logits: Logits) -> None:
        """Hand out the tokens that the pass has proved, and keep their rows."""
        if self._search is not None:
            self._settle_beams(self._search, logits)
            return
        if self._tree is None:
            path = []
        elif self._blank is not None:
            among = list(self._blank.among)
            self.tokens[self._blank.place] = among[logits.row(ROOT)[among].argmax()]
            path, self._blank = [ROOT], None
        else:
            path = self._verify(self._tree, logits)
        self.cache.keep([*range(self._lead), *(self._lead + node for node in path)])

    def _guess(self) -> Tree:
        depth = self.request.max_tokens - self.stats.new_tokens - 1
        # The first token never waits for a drafter to read the prompt.
        if self.request.drafter is None or self.stats.new_tokens == 0 or depth == 0:
            return Tree(self.tokens[self._root])
        return self.request.drafter.propose(self.tokens, depth)

    def _verify(self, tree: Tree, logits: Logits) -> list[int]:
        request = self.request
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
            self.done = stop or self.stats.new_tokens + len(path) == request.max_tokens
            if self.done:
                break
        self._count(len(path), len(tree) - 1, accepted)
        return path

    def _settle_beams(self, search: BeamSearch, logits: Logits) -> None:
        """No token is certain until the search ends, so all come out then."""
        best = search.settle(logits)
        self._count(0, search.drafted - self.stats.drafted, search.accepted - self.stats.accepted)
        if best is not None:
            for token, (row, guessed) in zip(best.tokens, best.steps, strict=True):
                self.request.listener.token(token, row, guessed)
            self.stats, self.done = replace(self.stats, new_tokens=len(best.tokens)), True

    def _count(self, new_tokens: int, drafted: int, accepted: int) -> None:
        stats, elapsed = self.stats, time.perf_counter() - self._started
        prompt_seconds = stats.prompt_seconds if self._passes else elapsed
        self.stats = replace(
            stats,
            new_tokens=stats.new_tokens + new_tokens,
            target_passes=self._passes,
            drafted=stats.drafted + drafted,
            accepted=stats.accepted + accepted,
            prompt_seconds=prompt_seconds,
            decode_seconds=elapsed - prompt_seconds,
        )
        self._passes += 1
