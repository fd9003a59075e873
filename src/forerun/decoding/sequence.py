"""A request's state between two rounds."""

import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TypeVar

from forerun.decoding.beam import BeamSearch
from forerun.decoding.choices import ChoiceSearch
from forerun.decoding.engine import KVCache
from forerun.decoding.prefix import Prefix
from forerun.decoding.request import Request, Stats
from forerun.decoding.tree import DraftTree

_T = TypeVar("_T")


class SequenceState:
    """Once it is prefilled, its KV cache holds every token but the last, which is the next tree's root."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.tokens = list(request.prompt)
        self.blank = request.blank
        self.kv_cache: KVCache | None = None  # the target's, while it runs
        encoded = request.encoder_input and request.encoder_input.tokens
        self.stats = Stats(prompt_tokens=len(encoded or self.tokens))
        self.started, self.started_at = False, 0.0
        self.rounds = 0  # that gave tokens or advanced its beams
        self.lends_prefill = False  # others wait to fork its KV cache right before its root
        self.done = False
        self.error: BaseException | None = None

    @property
    def search(self) -> BeamSearch | None:
        """It begins once the prompt has no blank."""
        return self.request.search if self.blank is None else None

    @property
    def choosing(self) -> ChoiceSearch | None:
        """Once the answer has begun."""
        choices = self.request.choices
        return choices if choices is not None and choices.has_started else None

    @property
    def cached(self) -> int:
        return 0 if self.kv_cache is None else self.kv_cache.length

    @property
    def unencoded(self) -> int:
        return 0 if self.kv_cache is None else self.kv_cache.unencoded

    @property
    def root(self) -> int:
        """The position of the token whose logits are needed next."""
        return (len(self.tokens) if self.blank is None else self.blank.place) - 1

    @property
    def to_prefill(self) -> int:
        """The tokens before the root that the KV cache lacks. A beam search commits tokens past its root."""
        return max(0, self.root - self.cached)

    @property
    def max_depth(self) -> int:
        """Of a draft tree. The target adds a token of its own."""
        return self.request.max_tokens - self.stats.new_tokens - 1

    def new_rows(self, tree: DraftTree) -> int:
        """The rows that its tree adds to a pass. Of a beam search's tree, most have run before."""
        return len(tree) if self.search is None else len(self.search.unscored)

    def counted(self, drafted: int, new_tokens: int = 0, accepted: int = 0) -> Stats:
        """Its statistics with the round that is under way."""
        stats, elapsed = self.stats, time.perf_counter() - self.started_at
        prompt_seconds = stats.prompt_seconds if self.rounds else elapsed
        return replace(
            stats,
            new_tokens=stats.new_tokens + new_tokens,
            target_passes=self.rounds,
            drafted=stats.drafted + drafted,
            accepted=stats.accepted + accepted,
            prompt_seconds=prompt_seconds,
            decode_seconds=elapsed - prompt_seconds,
        )

    def prefix(self) -> Prefix:
        request = self.request
        return Prefix.of(self.tokens, request.encoder_input, request.privacy, growing=not self.done)


def each(sequences: Iterable[SequenceState], work: Callable[[SequenceState], _T]) -> dict[SequenceState, _T]:
    """The results of those that succeed. An error ends only its own request, and goes to its listener."""
    results = {}
    for sequence in sequences:
        try:
            results[sequence] = work(sequence)
        except BaseException as error:
            sequence.error, sequence.done = error, True
    return results
