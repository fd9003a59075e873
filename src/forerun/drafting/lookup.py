"""Prompt lookup as a draft source: what followed the same tokens in the prompt, the reply or a prediction."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence

from forerun.decoding.tree import ROOT, DraftTree
from forerun.drafting import priors
from forerun.drafting.priors import LookupEvidence, log_odds
from forerun.drafting.source import Odds

# For each place in the text, how many tokens before it equal the sequence's last ones.
_Matches = dict[int, int]

_GAP = -1  # matches no token
_PLACES = 48  # bounds the work for a token, however often it occurs
_COPY = 8  # a match this long means that text is being copied
_SURE = 24  # a longer match is no safer: what ends a copy then is an edit, which can come anywhere
_EDIT = 24  # tokens that an edit may put in or take out
_WARM_UP = 32  # how far back the first round looks for a match


class Lookup:
    def __init__(self, prediction: Sequence[int] = (), encoder_input: Sequence[int] = ()) -> None:
        """The reply may copy from the `encoder_input` as from a prompt."""
        self._prediction = prediction
        self._text: list[int] = []
        self._places: defaultdict[int, list[int]] = defaultdict(list)
        self._seen = 0
        self._tree = DraftTree(_GAP)
        self._matches: dict[int, _Matches] = {ROOT: {}}
        # Where a copy last stood, and when. After an edit it most likely goes on just past there.
        self._anchor, self._anchored_at = 0, -math.inf
        for token in [*encoder_input, _GAP] if encoder_input else ():
            self._append(token)

    def begin(self, tokens: Sequence[int], tree: DraftTree) -> None:
        if self._prediction and not self._seen:
            # Led by the prompt's end, the prediction matches from the reply's first token.
            for token in [*tokens[-9:-1], *self._prediction, _GAP]:
                self._append(token)
        matches = self._matches[ROOT]
        for index in range(self._seen, len(tokens)):
            matches = self._extended(matches, tokens[index]) if index >= len(tokens) - _WARM_UP else {}
            self._append(tokens[index])
            if matches and max(matches.values()) >= _COPY:
                self._anchor, self._anchored_at = max(matches, key=matches.__getitem__), index
        self._seen, self._tree, self._matches = len(tokens), tree, {ROOT: matches}

    def odds(self, node: int) -> Odds:
        return {token: log_odds(priors.LOOKUP, evidence) for token, evidence in self.evidence(node).items()}

    def evidence(self, node: int) -> dict[int, LookupEvidence]:
        if node != ROOT:
            self._matches[node] = self._extended(
                self._matches[self._tree.parents[node]], self._tree.tokens[node]
            )
        return self._continuations(self._matches[node])

    def _append(self, token: int) -> None:
        self._text.append(token)
        self._places[token].append(len(self._text))

    def _extended(self, matches: _Matches, token: int) -> _Matches:
        text = self._text
        longer = [
            (place + 1, length + 1)
            for place, length in matches.items()
            if place < len(text) and text[place] == token
        ]
        if len(longer) > _PLACES:
            longer = sorted(longer, key=lambda match: -match[1])[:_PLACES]
        return dict.fromkeys(self._places.get(token, [])[-_PLACES:], 1) | dict(longer)

    def _continuations(self, matches: _Matches) -> dict[int, LookupEvidence]:
        longest: dict[int, int] = {}
        votes: Counter[int] = Counter()
        near = set()
        for place, length in matches.items():
            if place < len(self._text) and (token := self._text[place]) != _GAP:
                longest[token] = max(min(length, _SURE), longest.get(token, 0))
                votes[token] += 1
                if 0 <= place - self._anchor <= _EDIT and self._seen - self._anchored_at <= _EDIT:
                    near.add(token)
        best = sorted(longest, key=lambda token: (longest[token], token in near, votes[token]))[-3:]
        return {
            token: LookupEvidence(
                math.log(longest[token]),
                math.log(longest[best[-1]]),
                math.log(votes[token]),
                math.log(votes.total()),
                token in near,
            )
            for token in best
        }
