"""One call's in-flight requests: waiting for them, pausing them for a slow reader, and cancelling them.

It takes no lock, because Ctrl-C, a fork or the garbage collector may come between any two statements. The
loop's thread appends events, one reader takes them, and any thread may cancel.
"""

import math
import os
import queue
from collections import deque
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Self, TypeAlias

from forerun.decoding.request import Request
from forerun.errors import ForerunError
from forerun.frontend.job import Job
from forerun.frontend.reply import Event, Piece, Reply
from forerun.frontend.runner import RunnerLink

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

MAX_UNREAD = 256  # pieces; then the call's requests are paused until the reader takes them
_CANCELLED = "The request was cancelled; send it again."

News: TypeAlias = list[tuple[int, Piece | Reply]]  # each with the index of its job
_Make: TypeAlias = Callable[[Job, Callable[[Event], object]], Request]


class Handle:
    """Leaving its `with` block cancels whatever has not ended. An error in one job cancels the others."""

    def __init__(self, *, streaming: bool = False, max_logprobs: float = math.inf) -> None:
        """Only a `streaming` handle gives pieces, since waking a reader takes a core from the next pass."""
        self.streaming, self.cancelled = streaming, False
        self.on_request: Callable[[Job, Request], None] = lambda job, request: None  # before it is queued
        self._max_logprobs, self._logprobs = max_logprobs, 0
        self._process = os.getpid()
        self._jobs: Sequence[Job] | None = None
        self._made = 0  # the jobs that have become requests
        self._in_flight: dict[int, Request] = {}
        self._events: deque[tuple[int, Event]] = deque()
        self._replies: dict[int, Reply] = {}  # that the reader has taken
        self.finished: dict[int, Reply] = {}  # whether taken or not, so Ctrl-C in `take` loses none
        self.at_fault: int | None = None  # the job whose error ended the call
        self._waiters: set[Callable[[], object]] = set()
        self._event_loop: AbstractEventLoop | None = None  # of a reader that is waiting
        self._runner = RunnerLink()

    @property
    def ended(self) -> bool:
        """Whether the reader has taken every reply."""
        return self._jobs is not None and len(self._replies) == len(self._jobs)

    @property
    def replies(self) -> list[Reply]:
        return [reply for _, reply in sorted(self._replies.items())]

    @property
    def unscheduled(self) -> int:
        """The jobs that wait here, and that the scheduler does not count yet."""
        return 0 if self.cancelled else len(self._jobs or ()) - self._made

    def result(self) -> list[Reply]:
        while not self.ended:
            self.wait()
        return self.replies

    def wait(self) -> News:
        """Blocks until there is news, and takes it all."""
        return wait_for_any([self]).take()

    async def wait_async(self) -> News:
        import asyncio  # which is slow to import

        loop, news = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with suppress(RuntimeError):  # the event loop is closed
                loop.call_soon_threadsafe(news.set)

        try:
            self._event_loop = loop
            if self._events:
                await asyncio.sleep(0)  # Otherwise a reader that is always behind would starve other tasks.
            while not self._poll(wake):
                await news.wait()
                news.clear()
        finally:
            self._event_loop = None
            self._waiters.discard(wake)
        return self.take()

    def take(self) -> News:
        """What has come so far. A job's error is raised once all before it has been taken."""
        if self.cancelled and not self._events:
            raise ForerunError(_CANCELLED)
        news: News = []
        for _ in range(len(self._events)):
            if news and isinstance(self._events[0][1], BaseException):
                break
            index, event = self._events.popleft()
            if isinstance(event, BaseException):
                try:
                    raise event
                finally:
                    del event  # A cycle with its traceback would keep a closed model's weights.
            if isinstance(event, Reply):
                self._replies[index] = event
            news.append((index, event))
        if paused := [request for request in self._requests() if request.paused]:
            for request in paused:
                request.paused = False
            self._runner.wake()
        return news

    def require_wanted(self) -> None:
        """Long preparing calls this between its steps, so that it stops when the caller has left."""
        if self.cancelled:
            raise ForerunError(_CANCELLED)

    def cancel(self) -> None:
        """Its requests end within a round. A reader that still waits gets an error."""
        self.cancelled = True
        for request in self._requests():
            request.cancelled = True
        self._runner.wake()
        self._wake_reader()

    def fail(self, error: BaseException, index: int | None = None) -> None:
        if not self.cancelled:
            self.at_fault = index
            self._events.append((0, error))
        self.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.cancel()

    def begin(self, jobs: Sequence[Job], make: _Make, runner: RunnerLink) -> list[Request]:
        """For `Frontend.submit`: the first request, if any. Each makes the next when it starts to run."""
        self._jobs, self._runner = jobs, runner
        return [] if self.cancelled else self._next_requests(jobs, make)

    def _next_requests(self, jobs: Sequence[Job], make: _Make) -> list[Request]:
        """The next that can start at once, with any before it that must wait for another."""
        requests = []
        while (index := self._made) < len(jobs):
            job = jobs[index]
            requests.append(request := make(job, partial(self._send, index, job.logprobs_per_token)))
            request.group, request.after = self, None if job.after is None else self._in_flight.get(job.after)
            self.on_request(job, request)
            self._in_flight[index], self._made = request, index + 1
            if self.cancelled:  # by another thread, which may have missed this request
                request.cancelled = True
            # Behind a request that waits for a waiting one, the jobs run in turns.
            if request.after is None or request.after.after is not None:
                request.successors = partial(self._next_requests, jobs, make)
                break
        return requests

    def _send(self, index: int, logprobs_per_token: int, event: Event) -> None:
        if not isinstance(event, Piece):
            del self._in_flight[index]
        if isinstance(event, Reply):
            self.finished[index] = event
        if isinstance(event, BaseException):
            self.fail(event, index)
        elif (loop := self._event_loop) is not None and loop.is_closed():
            self.cancel()
        elif isinstance(event, Piece):
            self._logprobs += logprobs_per_token
            require_few_logprobs(self._logprobs, self._max_logprobs)
        if self.cancelled or (isinstance(event, Piece) and not self.streaming):
            return
        # Before the event is appended, so that the reader who takes it sees the pause, and ends it.
        if self.streaming and len(self._events) >= MAX_UNREAD:
            for request in self._requests():
                request.paused = True
        self._events.append((index, event))
        self._wake_reader()

    def _requests(self) -> list[Request]:
        return list(self._in_flight.values())  # a copy, since the loop's thread adds and removes

    def _poll(self, wake: Callable[[], object]) -> bool:
        """Whether there is news. The next event calls `wake` once."""
        if self._process != os.getpid():
            raise ForerunError("This stream was started before the process forked; start another here.")
        self._runner.require_other_thread()
        self._waiters.add(wake)
        return bool(self._events) or self.cancelled

    def _wake_reader(self) -> None:
        for wake in list(self._waiters):
            self._waiters.discard(wake)
            wake()


def require_few_logprobs(count: int, most: float) -> None:
    if count > most:
        raise ForerunError(
            f"The replies have over {most:,} log-probabilities; "
            "lower top_logprobs, max_tokens or n, or send several requests."
        )


def wait_for_any(handles: Collection[Handle]) -> Handle:
    """Blocks until one of them has news to `take`."""
    bell: queue.SimpleQueue[None] = queue.SimpleQueue()
    wake = partial(bell.put, None)
    try:
        while True:
            for handle in handles:
                if handle._poll(wake):
                    return handle
            bell.get()
    finally:
        for handle in handles:
            handle._waiters.discard(wake)
