"""One request, as jobs for the loop and the means to answer it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from forerun.frontend.job import Job
from forerun.frontend.reply import Piece, Reply
from forerun.protocols.bodies import Json
from forerun.protocols.errors import Failure

MAX_LOGPROBS = 10_000_000  # in the replies of one request


class Sse(NamedTuple):
    """A server-sent event. Without data it is a comment."""

    data: Json | str | None = None
    name: str | None = None


class Stream(Protocol):
    def opening(self) -> Iterable[Sse]:
        """The events that wait for no job."""

    def events(self, job: int, event: Piece | Reply) -> Iterable[Sse]: ...

    def keep_alive(self) -> Sse: ...

    def closing(self, outcome: Sequence[Reply] | Failure) -> Iterable[Sse]: ...


@dataclass(frozen=True)
class Call:
    """Its parts must not refer to it. A cycle would keep the prompt in memory until the next collection."""

    jobs: Sequence[Job]
    stream: Stream | None  # if the client asked for one. It then gets no `response`
    # From the jobs' replies, in order. An iterator may stand for a long array, which `json_text` then writes.
    response: Callable[[Sequence[Reply]], Json]


def answered(body: Json) -> Call:
    """A call that has no jobs."""
    return Call((), None, lambda replies: body)
