"""One request's share of each pass: its prompt, then a tree of guesses or its beams."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Self

from forerun.decoding.beam import BeamSearch
from forerun.decoding.engine import KVCache, Logits, Rows, chain_parents
from forerun.decoding.memory import ROUND, Memory, slots
from forerun.decoding.prefix import Entry, Prefix, PrefixCache
from forerun.decoding.request import Request, Stats
from forerun.decoding.tree import ROOT, Crowd, DraftTree

_WORTH_WAITING = 16  # shared tokens, for which a request waits a pass rather than reading them too
_TURN_OPENING = 16  # a prompt's last tokens, which a chat's next turn may spell otherwise


class Running:
    """A request with its cache. Between steps the cache lacks only tokens that no row has run."""

    def __init__(self, request: Request, prefixes: PrefixCache) -> None:
        self.request = request
        self.tokens = list(request.prompt)
        prompt = request.encoder_input and request.encoder_input.tokens
        self.stats = Stats(prompt_tokens=len(prompt or self.tokens))
        self.done = False
        self.error: BaseException | None = None
        self.rows = 1  # of its last tree
        self._prefixes = prefixes
        self._began: float | None = None
        self._blank = request.blank
        self._tree: DraftTree | None = None
        self._search: BeamSearch | None = None
        self._lead = 0
        self._passes = 0
        # A cache that forgets leaves forks: where other prompts have branched off, and at the last
        # pass's edge before a chat's next turn may.
        self._branches: set[int] = set()
        self._turn = self._inherited = 0

    @property
    def started(self) -> bool:
        return self._cache is not None

    @property
    def unread(self) -> int:
        """The tokens before the root that the cache lacks."""
        return 0 if self._search else self._root - self._kept

    @property
    def stretch(self) -> int:
        """Of the unread tokens, those up to the next branch that is worth a pass's edge."""
        ahead = [branch - self._kept for branch in self._branches if branch - self._kept >= _WORTH_WAITING]
        return min([self.unread, *ahead])

    def cost(self, memory: Memory, spare: int = 0) -> int:
        """The most that its caches can take after the next pass, with so many `spare` slots."""
        traits, beams = self._prefixes.engine.traits, self.request.search
        rows = max(ROUND, 0 if beams is None else beams.most_rows)
        length = max(len(self.tokens), self._kept) + rows + spare
        reading = traits.prefill_chunk if self.unread else 0
        return memory.cost(slots(length, self.request.encoder_input, traits), max(rows, reading))

    @property
    def _cache(self) -> KVCache | None:
        return self.request.cache

    @property
    def _kept(self) -> int:
        return 0 if self._cache is None else self._cache.length

    @property
    def _root(self) -> int:
        """The place of the token whose logits are needed next."""
        return (len(self.tokens) if self._blank is None else self._blank.place) - 1

    def follows(self, other: Self) -> bool:
        """Whether `other` is about to read more of this request's tokens."""
        end = other._kept + _WORTH_WAITING
        return (
            end <= min(self._root, other._root)
            and other.tokens[:end] == self.tokens[:end]
            and other._prefix().lends(self._prefix()) >= end
        )

    def leads(self, follower: Self) -> None:
        if self._prefixes.engine.traits.forgets:
            self._branches.add(min(self._prefix().lends(follower._prefix()), follower._root))

    def start(self, others: Sequence[Self]) -> None:
        """Take the best cache at hand."""
        wanted = Prefix.of(self.tokens[: self._root + 1], self.request.encoder_input, self.request.privacy)
        began = time.perf_counter()
        live = [Entry(run._cache, run._prefix()) for run in others if run._cache is not None]
        cache = self.request.cache = self._prefixes.take(wanted, live)
        if self._prefixes.engine.traits.forgets:
            self._inherited = cache.length
            self._branches = {self._prefixes.shared(wanted)}
            self._turn = self._root - _TURN_OPENING
        if self._began is None:
            self._began, self.stats = began, replace(self.stats, cached_tokens=cache.length)

    def release(self) -> None:
        """Hand over the caches, the drafter's too. If it is not done, it can start again."""
        cache, self.request.cache, self._search = self._cache, None, None
        if cache is not None:
            if self.request.search is not None:
                # Without the memory of the beams' rows.
                cache.keep([])
                cache = cache.fork(cache.length)
            self._prefixes.give(cache, self._prefix())
        for helper in (self.request.drafter, self.request.search):
            if helper is not None:
                helper.close()

    def plan(self, lead: int, crowd: Crowd) -> Rows:
        """This step's rows: a `lead` of unread prompt and, if that reaches the root, a tree."""
        assert self._cache is not None
        if self.request.search is not None and self._blank is None and not self.unread:
            self._search = self.request.search
            rows = self._search.plan(self._cache, self.tokens)
            self.rows = len(rows.tokens)
            return rows
        self._lead = lead
        self._leave_fork(self._cache, self._kept + lead + (lead == self.unread))
        tokens, parents = self.tokens[self._kept : self._kept + lead], chain_parents(lead)
        reaches = lead == self.unread and (self.request.search is None or self._blank is not None)
        # One that has had to wait first gets its whole cache back, which its drafter may fork.
        self._tree = self._guess(crowd) if reaches and not (lead and self.stats.new_tokens) else None
        if self._tree is None:
            return Rows(self._cache, tokens, parents, 0)
        self.rows = len(self._tree)
        parents += [lead + parent for parent in self._tree.parents]
        return Rows(self._cache, tokens + self._tree.tokens, parents, len(self._tree))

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
        assert self._cache is not None
        self._cache.keep([*range(self._lead), *(self._lead + node for node in path)])

    def _prefix(self) -> Prefix:
        return Prefix.of(self.tokens, self.request.encoder_input, self.request.privacy, growing=not self.done)

    def _leave_fork(self, cache: KVCache, end: int) -> None:
        """If the next pass, which runs up to `end`, goes past a branch."""
        passed = any(cache.length <= branch < end for branch in (*self._branches, self._turn))
        if passed and cache.length > self._inherited:
            self._prefixes.give(cache.fork(cache.length), self._prefix())

    def _guess(self, crowd: Crowd) -> DraftTree:
        depth = self.request.max_tokens - self.stats.new_tokens - 1
        # The first token never waits for a drafter to read the prompt.
        if self.request.drafter is None or self.stats.new_tokens == 0 or depth == 0:
            return DraftTree(self.tokens[self._root])
        return self.request.drafter.propose(self.tokens, depth, crowd)

    def _verify(self, tree: DraftTree, logits: Logits) -> list[int]:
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
        assert self._began is not None
        stats, elapsed = self.stats, time.perf_counter() - self._began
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
