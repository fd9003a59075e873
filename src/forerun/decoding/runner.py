"""The thread that steps the loop.

Callers only wait, so Ctrl-C reaches them at once and can never land in the middle of a round,
and the requests of several threads share their passes.
"""

import os
import threading
from collections.abc import Callable, Iterable

from forerun.decoding.loop import Loop
from forerun.decoding.request import Request
from forerun.errors import ForerunError


class Runner:
    """The thread lives only while there are requests, so an idle model is safe to fork or drop."""

    def __init__(self, loop: Loop, handovers: Iterable[Callable[[], None]] = ()) -> None:
        """`handovers` run in a caller's thread, just before ours takes the cores."""
        self.loop = loop
        self._handovers = tuple(handovers)
        self._locks: dict[int, threading.RLock] = {}
        self._thread: threading.Thread | None = None
        self._closed = False

    @property
    def _lock(self) -> "threading.RLock":
        """One for each process, since a fork may copy a lock while our thread holds it."""
        return self._locks.setdefault(os.getpid(), threading.RLock())

    def submit(self, requests: Iterable[Request]) -> None:
        with self._lock:
            if self._closed:
                raise ForerunError("This model is closed; load it again.")
            if self._thread is threading.current_thread():
                raise ForerunError("A draft function cannot call the model that it drafts for; load another.")
            if self._thread is not None and not self._thread.is_alive() and self.loop.busy:
                raise ForerunError("This process was forked in the middle of a reply; load the model again.")
            for request in requests:
                self.loop.add(request)
            if self._thread is None or not self._thread.is_alive():
                for handover in self._handovers:
                    handover()
                self._thread = threading.Thread(target=self._work, name="forerun", daemon=True)
                self._thread.start()

    def close(self) -> None:
        """End every request, and wait for the pass that is under way."""
        with self._lock:
            self._closed = True
            thread = self._thread
        # The collector may close a dropped model from any thread, ours included.
        if thread is not None and thread is not threading.current_thread():
            thread.join()

    def _work(self) -> None:
        while True:
            self.loop.step(cancel=self._closed)
            with self._lock:
                if not self.loop.busy:
                    self._thread = None
                    return
