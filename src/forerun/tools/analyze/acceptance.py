"""How often draft tokens are accepted, by depth and by source, as traces tell it."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from forerun.decoding.trace import DraftToken, Round

_Key = TypeVar("_Key", int, str)


@dataclass
class Acceptance:
    """A draft token is tried if its parent was accepted. `expected` adds up the tried ones' chances."""

    drafted: int = 0
    tried: int = 0
    accepted: int = 0
    expected: float = 0.0


def acceptance(
    rounds: Iterable[Round], key: Callable[[DraftToken], _Key], always: Iterable[_Key] = ()
) -> dict[_Key, Acceptance]:
    """The keys in `always` are there even if no draft token has them."""
    found = {each: Acceptance() for each in always}
    for token, tried, accepted in _outcomes(rounds):
        tally = found.setdefault(key(token), Acceptance())
        tally.drafted += 1
        tally.tried += tried
        tally.accepted += accepted
        tally.expected += tried * (token.chance or 0.0)
    return dict(sorted(found.items()))


def _outcomes(rounds: Iterable[Round]) -> Iterator[tuple[DraftToken, bool, bool]]:
    for each in rounds:
        # If the reply ended at an accepted token, that token's children were never tried.
        walked = [None, *each.accepted][: len(each.token_ids)]
        for index, token in enumerate(each.tree):
            yield token, token.parent in walked, index in each.accepted
