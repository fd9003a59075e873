"""/v1/chat/completions"""

from collections.abc import Callable, Iterator, Sequence

from forerun.errors import ForerunError
from forerun.frontend.frontend import Frontend
from forerun.frontend.reply import Piece, Reply
from forerun.protocols.bodies import Body, Json, required
from forerun.protocols.call import Call
from forerun.protocols.completions.choices import choices_call, streaming
from forerun.protocols.completions.logprobs import Logprobs
from forerun.protocols.openai import OPENAI
from forerun.protocols.route import Route, Service
from forerun.protocols.settings import choice_count


class Chat:
    """A job for each choice."""

    prefix, kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"
    has_reasoning = True

    def __init__(
        self, frontend: Frontend, body: Body, settings: Json, salt: str | None, drafts: bool
    ) -> None:
        self.jobs = frontend.prepare(read_messages(body), settings, choice_count(body), salt)
        self._logprobs = Logprobs(frontend.tokenizer)
        self._drafts = drafts
        self._opened = 0

    def choices(self, replies: Sequence[Reply]) -> Iterator[Json]:
        return (
            {
                "index": index,
                "message": {"role": "assistant", "content": None if reply.tool_calls else "", "refusal": None}
                | _content(reply),
                "logprobs": self._logprobs.of_chat(reply.logprobs),
                "finish_reason": reply.finish_reason,
            }
            for index, reply in enumerate(replies)
        )

    def opening(self) -> Iterator[Json]:
        """The role waits for the first token, since clients time the first chunk."""
        yield from ()

    def deltas(self, job: int, event: Piece | Reply) -> Iterator[Json]:
        choice: Json = {"index": job, "delta": {}, "logprobs": None, "finish_reason": None}
        # In order, since OpenAI's client appends each choice that it has not seen.
        for index in range(self._opened, job + 1):
            yield choice | {"index": index, "delta": {"role": "assistant", "content": ""}}
        self._opened = max(self._opened, job + 1)
        if isinstance(event, Reply):
            yield choice | {"finish_reason": event.finish_reason}
        elif (delta := _content(event)) or event.logprobs or self._drafts:
            guessed = {"guessed": event.guessed} if self._drafts else {}
            yield choice | {"delta": delta, "logprobs": self._logprobs.of_chat(event.logprobs), **guessed}

    def tokens(self, replies: Sequence[Reply]) -> tuple[int, int, int]:
        first = replies[0].stats
        return first.prompt_tokens, first.cached_tokens, sum(reply.stats.new_tokens for reply in replies)


def read_messages(body: Body) -> list[Json]:
    messages = required(body, "messages", list)
    if not messages or not all(isinstance(message, dict) for message in messages):
        raise ForerunError("messages must be an array of one or more objects with a role and content.")
    return messages


def _content(part: Piece | Reply) -> Json:
    fields = {"content": part.text, "reasoning_content": part.reasoning, "tool_calls": part.tool_calls}
    return {name: value for name, value in fields.items() if value}


def _prepare(service: Service, body: Body, check: Callable[[], None]) -> Call:
    settings, stream = service.settings(body, "chat"), streaming(body, may_draft=True)
    chat = Chat(service.frontend, body, settings, service.salt(body), bool(stream and stream.drafts))
    return choices_call(chat, service, stream)


ROUTE = Route(OPENAI, _prepare, choice_count)
