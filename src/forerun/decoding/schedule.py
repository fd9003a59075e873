"""Which requests run and which wait, within the limit on the caches' memory.

No request reserves room for a reply that it may never make. When the running ones outgrow the limit, the
youngest gives up its cache and waits. It later reads its tokens again, which changes none of them.
"""

from collections import deque
from collections.abc import Sequence

from forerun.decoding.memory import PAGE, Memory
from forerun.decoding.prefix import PrefixCache
from forerun.decoding.running import Running

MAX_RUNNING = 16
_WATCHED = 4096  # a step looks no further down the queue
_IDLE_SHARE = 3  # finished requests' caches take at most a third of the limit


class Schedule:
    """Any thread may append to `incoming`. The rest belongs to the loop's thread."""

    def __init__(self, memory: Memory, prefixes: Sequence[PrefixCache]) -> None:
        self.incoming: deque[Running] = deque()
        self.waiting: list[Running] = []
        self.running: list[Running] = []
        self.cache_bytes = 0
        self._memory, self._prefixes = memory, prefixes

    def withdrawn(self, everyone: bool) -> list[Running]:
        """Takes the requests that are done or cancelled out."""
        self.waiting += [self.incoming.popleft() for _ in range(len(self.incoming))]
        found = []
        for runs in (self.running, self.waiting):
            head = runs[:_WATCHED]
            gone = {run for run in head if everyone or run.done or run.request.cancelled}
            if gone:
                found += [run for run in head if run in gone]
                runs[:_WATCHED] = [run for run in head if run not in gone]
        return found

    def admit(self) -> None:
        """In the order of arrival, while each running request would have a page to grow into."""
        for run in self.waiting[:_WATCHED]:
            if run.request.after is not None and not run.request.after.ended:
                continue
            needed = sum(each.cost(self._memory, PAGE) for each in (*self.running, run))
            if self.running and (len(self.running) == MAX_RUNNING or needed > self._memory.limit):
                break
            self.running.append(run)
            self.waiting.remove(run)

    def overflow(self) -> Running | None:
        """Sends the youngest request back if the next pass might not fit. It must give up its cache."""
        if len(self.running) < 2 or self._held() <= self._memory.limit:
            return None
        self.waiting.insert(0, self.running.pop())
        return self.waiting[0]

    def trim(self) -> None:
        """Finished requests' caches get the room that the running ones leave."""
        held, memory = self._held(), self._memory
        for prefixes in self._prefixes:
            prefixes.trim(memory, memory.limit - held, memory.limit // _IDLE_SHARE)
        self.cache_bytes = held + max(each.held(memory) for each in self._prefixes)

    def _held(self) -> int:
        return sum(run.cost(self._memory) for run in self.running)
