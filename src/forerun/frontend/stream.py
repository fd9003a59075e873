"""A reply in pieces, for a thread and for asyncio."""

import weakref
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Self

from forerun.errors import ForerunError
from forerun.frontend.handle import Handle, News
from forerun.frontend.partial_reply import PartialReply
from forerun.frontend.reply import Piece, Reply

if TYPE_CHECKING:
    from asyncio import Task


class _Pieces:
    """What both kinds of stream share."""

    def __init__(self, handle: Handle, model: object) -> None:
        self._handle, self._so_far = handle, PartialReply()
        handle.on_request = self._so_far.follow
        self._model = model  # which would close itself if it were dropped
        self._pieces: deque[Piece | Reply] = deque()
        self._reply: Reply | None = None
        self._cancel = weakref.finalize(self, handle.cancel)

    @property
    def reply(self) -> Reply:
        """Until the stream has ended, it holds the pieces that were read, and is "unfinished"."""
        return self._reply or self._so_far.reply()

    def _pop(self, news: News) -> Piece | None:
        """None at the end."""
        self._pieces.extend(event for _, event in news)
        if isinstance(event := self._pieces.popleft(), Piece):
            self._so_far.pieces.append(event)
            return event
        self._reply = event
        self._close()
        return None

    def _close(self) -> None:
        self._cancel()
        self._model = None


class Stream(_Pieces):
    """Yields a reply's pieces, and has `.reply`. Closing, dropping or Ctrl-C cancels the request."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Piece:
        try:
            if self._cancel.alive and (piece := self._pop([] if self._pieces else self._handle.wait())):
                return piece
        except BaseException as error:
            if self._cancel.alive or not isinstance(error, ForerunError):  # else another thread closed it
                self._close()  # A notebook keeps the traceback of a Ctrl-C, and with it this stream.
                raise
        raise StopIteration

    def close(self) -> None:
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._close()


class AsyncStream(_Pieces):
    """As `Stream`. Cancelling the task that reads it cancels the request too."""

    _unfollow: Callable[[], object] | None = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Piece:
        try:
            if self._cancel.alive:
                self._follow_task()
                if piece := self._pop([] if self._pieces else await self._handle.wait_async()):
                    return piece
        except BaseException as error:
            if self._cancel.alive or not isinstance(error, ForerunError):  # else another task closed it
                self._close()
                raise
        raise StopAsyncIteration

    def _follow_task(self) -> None:
        """A task that is cancelled while it awaits something else keeps this stream in its traceback."""
        import asyncio  # which is slow to import

        if self._unfollow is not None:
            self._unfollow()
        if (task := asyncio.current_task()) is not None:
            task.add_done_callback(on_done := partial(_cancel_with, self._handle))
            self._unfollow = weakref.finalize(self, _unfollow, weakref.ref(task), on_done)

    async def aclose(self) -> None:
        self._close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        self._close()


def _cancel_with(handle: Handle, task: "Task[object]") -> None:
    if task.cancelled():
        handle.cancel()


def _unfollow(task: "weakref.ref[Task[object]]", on_done: "Callable[[Task[object]], None]") -> None:
    if (alive := task()) is not None:
        alive.remove_done_callback(on_done)
