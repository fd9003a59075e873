"""From the chance that a prior claims to how often it is right, learnt within one request."""

from bisect import bisect
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

_BANDS = (0.15, 0.5)
_TRUST = 4.0  # how many outcomes weigh as much as the claim
_KEEP = 0.98  # of the past, at each outcome


@dataclass
class Tally:
    """Recent outcomes beside what was claimed for them."""

    count: float = 0.0
    hits: float = 0.0
    claimed: float = 0.0

    def add(self, claim: float, hit: bool) -> None:
        self.count = _KEEP * self.count + 1
        self.hits = _KEEP * self.hits + hit
        self.claimed = _KEEP * self.claimed + claim

    def corrected(self, claim: float) -> float:
        """Scales the chance down after too few hits, and the chance of a miss down after too many."""
        if self.hits <= self.claimed:
            return claim * (self.hits + _TRUST) / (self.claimed + _TRUST)
        return 1 - (1 - claim) * (self.count - self.hits + _TRUST) / (self.count - self.claimed + _TRUST)


class Calibration:
    """A tally for each kind of draft token and each band of claimed chance."""

    def __init__(self) -> None:
        self._tallies: defaultdict[Hashable, Tally] = defaultdict(Tally)

    def tally(self, kind: Hashable, claim: float) -> Tally:
        return self._tallies[kind, bisect(_BANDS, claim)]
