"""The sequences that wait, by the call that each belongs to."""

from collections import Counter, deque
from collections.abc import Callable, Hashable
from itertools import islice

from forerun.decoding.sequence import SequenceState

_WATCHED = 1024  # a step looks no further down a group


def group_of(sequence: SequenceState) -> Hashable:
    return sequence if sequence.request.group is None else sequence.request.group


class Queue:
    """Any thread may `put` and take the length. The rest belongs to the loop's thread."""

    def __init__(self) -> None:
        self._incoming: deque[SequenceState] = deque()
        self._groups: dict[Hashable, deque[SequenceState]] = {}  # the longest without a turn first
        self._length = 0

    def __len__(self) -> int:
        return len(self._incoming) + self._length

    def put(self, sequence: SequenceState) -> None:
        self._incoming.append(sequence)

    def put_back(self, sequence: SequenceState) -> None:
        """Ahead of the rest of its group."""
        self._groups.setdefault(group_of(sequence), deque()).appendleft(sequence)
        self._length += 1

    def matching(self, test: Callable[[SequenceState], bool]) -> list[SequenceState]:
        self._take_incoming()
        return [each for group in self._groups.values() for each in islice(group, _WATCHED) if test(each)]

    def next(self, places: Counter[Hashable]) -> SequenceState | None:
        """The first that can run, of the group that holds the fewest `places`."""
        self._take_incoming()
        groups = (self._groups[group] for group in sorted(self._groups, key=places.__getitem__))
        return next((each for group in groups for each in islice(group, _WATCHED) if can_run(each)), None)

    def remove(self, sequence: SequenceState) -> None:
        """Its group goes to the back."""
        group = self._groups.pop(group_of(sequence))
        group.remove(sequence)
        self._length -= 1
        if group:
            self._groups[group_of(sequence)] = group

    def _take_incoming(self) -> None:
        while self._incoming:
            self._length += 1
            sequence = self._incoming.popleft()
            self._groups.setdefault(group_of(sequence), deque()).append(sequence)


def can_run(sequence: SequenceState) -> bool:
    request = sequence.request
    return not request.paused and (request.after is None or request.after.ended)
