"""The sequences that wait, by the call that each belongs to."""

from collections import Counter, deque
from collections.abc import Hashable, Iterator
from itertools import chain

from forerun.decoding.sequence import SequenceState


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

    def __iter__(self) -> Iterator[SequenceState]:
        while self._incoming:
            self._length += 1
            sequence = self._incoming.popleft()
            self._groups.setdefault(group_of(sequence), deque()).append(sequence)
        return chain.from_iterable(self._groups.values())

    def next(self, places: Counter[Hashable]) -> SequenceState | None:
        """The first that can run, of the group that holds the fewest `places`."""
        new = (sequence for sequence in self if group_of(sequence) not in places)
        groups = (self._groups.get(group, ()) for group in sorted(places, key=places.__getitem__))
        return next(filter(can_run, chain(new, chain.from_iterable(groups))), None)

    def remove(self, sequence: SequenceState) -> None:
        """Its group goes to the back."""
        group = self._groups.pop(group_of(sequence))
        group.remove(sequence)
        self._length -= 1
        if group:
            self._groups[group_of(sequence)] = group


def is_over(sequence: SequenceState) -> bool:
    return sequence.done or sequence.request.cancelled


def can_run(sequence: SequenceState) -> bool:
    """One that is over needs a step too, to end it."""
    request = sequence.request
    return is_over(sequence) or (not request.paused and (request.after is None or request.after.ended))
