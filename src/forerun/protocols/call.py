"""One request of OpenAI's API, as jobs for the loop and the means to answer it."""

import secrets
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Protocol

from forerun.frontend.handle import require_few_logprobs
from forerun.frontend.job import Job
from forerun.frontend.reply import Piece, Reply
from forerun.protocols.bodies import Body, Json, optional

MAX_LOGPROBS = 10_000_000  # in the replies of one request


class Route(Protocol):
    """What differs between chats and completions. `replies` are in the order of the jobs."""

    prefix: str
    kind: str
    chunk_kind: str
    jobs: list[Job]

    def choices(self, replies: Sequence[Reply]) -> Iterator[Json]: ...

    def opening(self) -> Iterator[Json]:
        """A stream's choices that wait for no job."""

    def deltas(self, job: int, event: Piece | Reply) -> Iterator[Json]:
        """A stream's choices for one event."""

    def tokens(self, replies: Sequence[Reply]) -> tuple[int, int, int]:
        """Those of the prompts, the cached ones among them, and the new ones."""


@dataclass(frozen=True)
class Streaming:
    usage: bool
    drafts: bool  # for the playground: a chunk for every token, which says whether it was a draft token


def streaming(body: Body, *, may_draft: bool) -> Streaming | None:
    options = optional(body, "stream_options", dict) or {}
    usage, drafts = (bool(optional(options, f"include_{name}", bool)) for name in ("usage", "drafts"))
    return Streaming(usage, drafts and may_draft) if optional(body, "stream", bool) else None


class Call:
    """Its JSON has iterators in the place of long arrays, for `json_text` to write a part at a time."""

    def __init__(self, route: Route, model: str, stream: Streaming | None) -> None:
        # Most replies end long before max_tokens, so the handle counts the rest as they come.
        require_few_logprobs(sum(job.min_tokens * job.logprobs_per_token for job in route.jobs), MAX_LOGPROBS)
        self.jobs, self.stream = route.jobs, stream
        self._route = route
        self._head = {
            "id": f"{route.prefix}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": model,
        }

    def response(self, replies: Sequence[Reply]) -> Json:
        choices = self._route.choices(replies)
        return {**self._head, "object": self._route.kind, "choices": choices, "usage": self._usage(replies)}

    def first_chunks(self) -> Iterator[Json]:
        return (self._chunk([choice]) for choice in self._route.opening())

    def chunks(self, job: int, event: Piece | Reply) -> Iterator[Json]:
        return (self._chunk([choice]) for choice in self._route.deltas(job, event))

    def last_chunks(self, replies: Sequence[Reply]) -> list[Json]:
        if self.stream is None or not self.stream.usage:
            return []
        stats = {"stats": asdict(replies[0].stats)} if self.stream.drafts else {}
        return [self._chunk([]) | {"usage": self._usage(replies), **stats}]

    def _chunk(self, choices: list[Json]) -> Json:
        usage = {"usage": None} if self.stream and self.stream.usage else {}
        return {**self._head, "object": self._route.chunk_kind, "choices": choices, **usage}

    def _usage(self, replies: Sequence[Reply]) -> Json:
        prompt, cached, new = self._route.tokens(replies)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": new,
            "total_tokens": prompt + new,
            "prompt_tokens_details": {"cached_tokens": cached},
        }
