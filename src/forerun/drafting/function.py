"""A function of the user's as a draft source."""

import time
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from forerun import numerics
from forerun.decoding.engine import Top
from forerun.decoding.sampling import Sampler
from forerun.decoding.tree import DraftTree
from forerun.drafting import priors, suggestions
from forerun.drafting.answers import DraftFunction, Support, ask
from forerun.drafting.costs import RETRY_SHARE
from forerun.drafting.ledger import Ledger
from forerun.drafting.source import Odds, likeliest

_FIRST_CREDIT, _MOST_CREDIT = 1.0, 8.0  # in tokens of plain decoding


class Function:
    """One that returns token ids is called once in a round, and one that returns q for each draft token.

    Its q is treated as a draft model's. The draw is ours, so no mistake of the function can bias a reply.
    """

    def __init__(self, function: DraftFunction, sampler: Sampler) -> None:
        self._function, self._sampler = function, sampler
        self._tokens: Sequence[int] = ()
        self._tree = DraftTree(0)
        self._chain: tuple[int, ...] = ()  # its first choices, below the root
        self.asking = True  # until it returns token ids

    def begin(self, tokens: Sequence[int], tree: DraftTree) -> None:
        self._tokens, self._tree, self._chain, self.asking = tokens, tree, (), True

    def odds(self, node: int) -> Odds:
        """Only below its first choices, since the planner does not price its calls."""
        path = self._tree.paths[node]
        if path != self._chain[: len(path)]:
            return {}
        if (q := self._ask(path)) is None:
            return dict.fromkeys(self._chain[len(path) :][:1], priors.FUNCTION)
        best = np.array(numerics.best(q.logprobs, min(suggestions.CANDIDATES, len(q.ids))), np.int32)
        top = Top(best, q.logprobs[best], 0.0)
        found = suggestions.evidence(top, q.ids, self._sampler, [*self._tokens, *path])
        odds = {token: priors.log_odds(priors.SEPARATE_MODEL, evidence) for token, evidence in found.items()}
        self._chain += (likeliest(odds),) if odds else ()
        return odds

    def distribution(self, node: int) -> NDArray[np.float64] | None:
        """After a node of a chain. None once the function has returned token ids, which `odds` then gives."""
        if (q := self._ask(path := self._tree.paths[node])) is None:
            return None
        return suggestions.distribution(q.logprobs, q.ids, self._sampler, [*self._tokens, *path])

    def _ask(self, path: tuple[int, ...]) -> Support | None:
        if not self.asking:
            return None
        answer = ask(self._function, [*self._tokens, *path], self._sampler.vocab_size)
        if isinstance(answer, tuple):
            self._chain, self.asking = path + answer, False
            return None
        return answer


class Rationed(Function):
    """Called only while its right draft tokens have saved more time than its calls have taken.

    A small allowance for each token lets a function that has lost try again, rarely.
    """

    def __init__(
        self, function: DraftFunction, sampler: Sampler, ledger: Ledger, token_seconds: Callable[[], float]
    ) -> None:
        """`token_seconds` gives the most that a draft token can save in the present round."""
        super().__init__(function, sampler)
        self._ledger, self._token_seconds = ledger, token_seconds
        self._length, self._saved = 0, 0.0
        self._credit = _FIRST_CREDIT

    def begin(self, tokens: Sequence[int], tree: DraftTree) -> None:
        if self._length:
            new = tokens[self._length :]
            right = len(DraftTree(0, self._chain).walk(new)) - 1
            # A right token may have got no row, or a dear one.
            saved = min(right, self._ledger.saved - self._saved) if self._chain else 0
            self._credit = min(_MOST_CREDIT, self._credit + saved + RETRY_SHARE * len(new))
        self._length, self._saved = len(tokens), self._ledger.saved
        super().begin(tokens, tree)

    def odds(self, node: int) -> Odds:
        self.asking &= self._credit > 0 and self._token_seconds() > 0
        if not self.asking:
            return super().odds(node)
        started = time.perf_counter()
        odds = super().odds(node)
        self._credit -= (time.perf_counter() - started) / self._token_seconds()
        return odds
