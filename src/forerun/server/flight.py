"""A call's jobs on their way through the loop, as the event loop sees them."""

import asyncio
import time
from collections.abc import Sequence
from functools import partial

from forerun.frontend.reply import Piece, Reply
from forerun.frontend.stream import Event
from forerun.protocols.call import Call
from forerun.protocols.errors import HttpError
from forerun.server.metrics import Metrics

CLIENT_LEFT = 499


class Flight:
    """Hears of the jobs from the loop's thread. Whoever submits them must `cancel` in the end."""

    def __init__(self, call: Call, metrics: Metrics, arrived: float) -> None:
        self._call, self._metrics, self._arrived = call, metrics, arrived
        self._events: asyncio.Queue[tuple[int, Event]] = asyncio.Queue()
        self._replies: dict[int, Reply] = {}
        for job, (_, builder) in enumerate(call.jobs):
            builder.send = partial(_relay, asyncio.get_running_loop(), self._events, job, bool(call.stream))

    @property
    def ended(self) -> bool:
        return len(self._replies) == len(self._call.jobs)

    @property
    def replies(self) -> Sequence[Reply]:
        return [reply for _, reply in sorted(self._replies.items())]

    async def news(self) -> list[tuple[int, Piece | Reply]]:
        """Waits for an event, and gives all that have come. Raises if a job failed or the client left."""
        events = [await self._events.get()]
        events += [self._events.get_nowait() for _ in range(self._events.qsize())]
        found = []
        for job, event in events:
            if isinstance(event, BaseException):
                raise event
            if isinstance(event, Reply):
                self._replies[job] = event
                self._metrics.count(event.stats, time.monotonic() - self._arrived)
            found.append((job, event))
        return found

    def cancel(self) -> None:
        self._events.put_nowait((0, HttpError(CLIENT_LEFT, "The client left.")))
        for request, _ in self._call.jobs:
            request.cancelled = True


def _relay(
    loop: asyncio.AbstractEventLoop,
    events: asyncio.Queue[tuple[int, Event]],
    job: int,
    streamed: bool,
    event: Event,
) -> None:
    # Waking the event loop takes a core from the next pass.
    if streamed or not isinstance(event, Piece):
        loop.call_soon_threadsafe(events.put_nowait, (job, event))
