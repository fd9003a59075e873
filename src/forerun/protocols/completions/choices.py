"""What chats and completions share: a response with choices and their usage, whole or in chunks."""

import secrets
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Protocol

from forerun.frontend.job import Job
from forerun.frontend.reply import Piece, Reply
from forerun.protocols.bodies import Body, Json, optional
from forerun.protocols.call import Call, Sse
from forerun.protocols.errors import Failure
from forerun.protocols.openai import OPENAI
from forerun.protocols.replay import replay_fields
from forerun.protocols.route import Service


class Choices(Protocol):
    """What differs between chats and completions. `replies` are in the order of the jobs."""

    prefix: str
    kind: str
    chunk_kind: str
    has_reasoning: bool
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


def choices_call(choices: Choices, service: Service, wanted: Streaming | None) -> Call:
    head = {
        "id": f"{choices.prefix}-{secrets.token_hex(12)}",
        "created": int(time.time()),
        "model": service.frontend.name,
        **replay_fields(service, choices.jobs),
    }

    def response(replies: Sequence[Reply]) -> Json:
        each, usage = choices.choices(replies), _usage(choices, replies)
        return {**head, "object": choices.kind, "choices": each, "usage": usage}

    return Call(choices.jobs, None if wanted is None else _Chunks(choices, head, wanted), response)


@dataclass(frozen=True)
class _Chunks:
    choices: Choices
    head: Json
    wanted: Streaming

    def opening(self) -> Iterator[Sse]:
        return (Sse(self._chunk([choice])) for choice in self.choices.opening())

    def events(self, job: int, event: Piece | Reply) -> Iterator[Sse]:
        return (Sse(self._chunk([choice])) for choice in self.choices.deltas(job, event))

    def keep_alive(self) -> Sse:
        return Sse()

    def closing(self, outcome: Sequence[Reply] | Failure) -> Iterator[Sse]:
        if isinstance(outcome, Failure):
            yield Sse(OPENAI.error(outcome))
        elif self.wanted.usage:
            stats = {"stats": asdict(outcome[0].stats)} if self.wanted.drafts else {}
            yield Sse(self._chunk([]) | {"usage": _usage(self.choices, outcome), **stats})
        yield Sse("[DONE]")

    def _chunk(self, choices: list[Json]) -> Json:
        usage = {"usage": None} if self.wanted.usage else {}
        return {**self.head, "object": self.choices.chunk_kind, "choices": choices, **usage}


def _usage(choices: Choices, replies: Sequence[Reply]) -> Json:
    prompt, cached, new = choices.tokens(replies)
    details = {"reasoning_tokens": sum(reply.stats.reasoning_tokens for reply in replies)}
    return {
        "prompt_tokens": prompt,
        "completion_tokens": new,
        "total_tokens": prompt + new,
        "prompt_tokens_details": {"cached_tokens": cached},
        **({"completion_tokens_details": details} if choices.has_reasoning else {}),
    }
