"""The thread that steps the loop.

Callers only wait, so Ctrl-C reaches them at once and can never land in the middle of a round,
and the requests of several threads share their passes.
"""

import os
import queue
import threading
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from forerun.decoding.loop import Loop
from forerun.decoding.request import Request
from forerun.errors import ForerunError
from forerun.loaded import Handovers


class Runner:
    """The thread lives only while there are requests, and sleeps while all of them are paused."""

    def __init__(self, loop: Loop, handovers: Handovers) -> None:
        self.loop = loop
        self._handovers = handovers
        for handover in handovers:  # the thread that loaded the model may never call it
            handover()
        self._locks: dict[int, threading.RLock] = {}
        self._thread: threading.Thread | None = None  # the latest
        self._working = False
        self._process = os.getpid()
        self._closed = False
        self._bell: queue.SimpleQueue[None] | None = None  # while the thread is about to sleep, or sleeps
        self.link = RunnerLink(weakref.ref(self))

    @property
    def _lock(self) -> "threading.RLock":
        """One for each process, since a fork may copy a lock while our thread holds it."""
        return self._locks.setdefault(os.getpid(), threading.RLock())

    def submit(self, requests: Iterable[Request]) -> None:
        with self._lock:
            if self._closed:
                raise ForerunError("This model is closed; load it again.")
            self.require_other_thread()
            if self._process != os.getpid():
                # A fork has copied the parent's requests, but not the thread that was answering them.
                self._end_requests()
                self._working, self._bell, self._process = False, None, os.getpid()
            for request in requests:
                self.loop.add(request)
            if not self._working or self._bell is not None:
                for handover in self._handovers:
                    handover()
            self.link.wake()
            if not self._working:
                thread = threading.Thread(target=self._work, name="forerun", daemon=True)
                thread.start()
                self._thread, self._working = thread, True

    def require_other_thread(self) -> None:
        if self._thread is threading.current_thread():
            raise ForerunError(
                "A draft function, a logits processor or stop_when cannot call the model that runs it; "
                "load another."
            )

    def close(self) -> None:
        """End every request, and wait for the pass that is under way."""
        with self._lock:
            self._closed = True
            thread = self._thread
        self.link.wake()
        # The collector may close a dropped model from any thread, ours included.
        if thread is not None and thread is not threading.current_thread():
            thread.join()

    def _work(self) -> None:
        with self._lock:
            if self._thread is not threading.current_thread():
                return  # Ctrl-C came while we were being started, and the next call starts another.
        try:
            while self._goes_on():
                if self.loop.scheduler.busy:
                    self.loop.step()
                else:
                    self._sleep()
        except BaseException:
            # Not one request's error, so no state can be trusted. But nobody may be left waiting.
            with self._lock:
                self._closed = True
            self._end_requests()
            raise

    def _goes_on(self) -> bool:
        with self._lock:
            if self._closed:
                self._end_requests()
            load = self.loop.scheduler.load
            self._working = load.waiting + load.running > 0
            return self._working

    def _sleep(self) -> None:
        bell = self._bell = queue.SimpleQueue()
        # Whoever came before the bell was there has not rung it.
        if not self._closed and not self.loop.scheduler.busy:
            bell.get()
        self._bell = None

    def _end_requests(self) -> None:
        self.loop.scheduler.retire(everyone=True)


@dataclass(frozen=True)
class RunnerLink:
    """What a handle holds of its runner. It does not keep the weights alive."""

    _runner: Callable[[], Runner | None] = lambda: None

    def wake(self) -> None:
        """For after a resume or a cancel. A finalizer may call it."""
        if (runner := self._runner()) is not None and (bell := runner._bell) is not None:
            bell.put(None)

    def require_other_thread(self) -> None:
        if (runner := self._runner()) is not None:
            runner.require_other_thread()
