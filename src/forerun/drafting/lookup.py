"""Guesses that cost nothing: what followed the same tokens in the prompt, the reply or a prediction."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence

from forerun.decoding.tree import ROOT, Tree
from forerun.drafting.source import Odds

# For each place in the text, how many tokens before it equal the sequence's last ones.
_Matches = dict[int, int]

_GAP = -1  # matches no token
_PLACES = 48  # bounds the work for a token, however often it occurs
_WARM_UP = 32  # how far back the first round looks for a match


class Lookup:
    def __init__(self, prediction: Sequence[int] = ()) -> None:
        self._prediction = prediction
        self._text: list[int] = []
        self._places: defaultdict[int, list[int]] = defaultdict(list)
        self._seen = 0
        self._tree = Tree(_GAP)
        self._matches: dict[int, _Matches] = {ROOT: {}}
        # Where a copy last stood. After an edit it most likely goes on just past there.
        self._anchor = 0

    def begin(self, tokens: Sequence[int], tree: Tree) -> None:
        if self._prediction and not self._seen:
            # Led by the prompt's end, the prediction matches from the reply's first token.
            for token in [*tokens[-9:-1], *self._prediction, _GAP]:
                self._append(token)
        matches = self._matches[ROOT]
        for index in range(self._seen, len(tokens)):
            matches = self._extended(matches, tokens[index]) if index >= len(tokens) - _WARM_UP else {}
            self._append(tokens[index])
            if matches and max(matches.values()) >= 4:
                self._anchor = max(matches, key=matches.__getitem__)
        self._seen, self._tree, self._matches = len(tokens), tree, {ROOT: matches}

    def guess(self, nodes: Sequence[int]) -> list[Odds]:
        for node in nodes:
            if node != ROOT:
                before = self._matches[self._tree.parents[node]]
                self._matches[node] = self._extended(before, self._tree.tokens[node])
        return [self._odds(self._matches[node]) for node in nodes]

    def close(self) -> None:
        pass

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

    def _odds(self, matches: _Matches) -> Odds:
        return {
            token: -2.0 + 1.3 * f[0] + 1.0 * f[1] + 0.3 * f[2] + f[3]
            for token, f in self._features(matches).items()
        }

    def _features(self, matches: _Matches) -> dict[int, tuple[float, ...]]:
        longest: dict[int, int] = {}
        votes: Counter[int] = Counter()
        near = set()
        for place, length in matches.items():
            if place < len(self._text) and (token := self._text[place]) != _GAP:
                longest[token] = max(length, longest.get(token, 0))
                votes[token] += 1
                if 0 <= place - self._anchor <= 16:
                    near.add(token)
        best = sorted(longest, key=lambda token: (longest[token], token in near, votes[token]))[-3:]
        return {
            token: (
                math.log(longest[token]),
                math.log(longest[token] / longest[best[-1]]),
                math.log(votes[token]),
                token in near,
                math.log(votes.total()),
            )
            for token in best
        }
