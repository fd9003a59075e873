"""/v1/responses: the response to a request, whole or as events."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, count

from forerun.frontend.job import Job
from forerun.frontend.reply import Piece, Reply
from forerun.protocols.bodies import Body, Json, optional
from forerun.protocols.call import Call, Sse
from forerun.protocols.completions.logprobs import Logprobs
from forerun.protocols.errors import Failure
from forerun.protocols.left_out import report_built_in_tools
from forerun.protocols.openai import OPENAI
from forerun.protocols.replay import replay_fields
from forerun.protocols.responses.history import entry
from forerun.protocols.responses.output import Output
from forerun.protocols.responses.request import Asked, across_sessions, read_request
from forerun.protocols.responses.stored import OwnResponses, new_response_id
from forerun.protocols.responses.truncation import truncated
from forerun.protocols.route import Route, Service


class _Response:
    def __init__(self, service: Service, job: Job, asked: Asked, keeper: OwnResponses | None) -> None:
        frontend, options = service.frontend, job.options
        self._keeper, self._history = keeper, asked.history if keeper else []
        self._head: Json = {
            "id": new_response_id(),
            "object": "response",
            "created_at": int(time.time()),
            "model": frontend.name,
            **replay_fields(service, [job]),
            "status": "in_progress",
            **dict.fromkeys(("completed_at", "error", "incomplete_details", "usage")),
            **asked.echo,
            "store": keeper is not None,
            "background": False,
            "temperature": options.sampling.temperature,
            "top_p": options.sampling.top_p,
            "top_logprobs": options.top_logprobs,
            "parallel_tool_calls": options.parallel_tool_calls,
        }
        logprobs = Logprobs(frontend.tokenizer)
        self.output = Output(self._head["id"], asked.tools, logprobs, asked.encrypted_reasoning)

    def whole(self, replies: Sequence[Reply]) -> Json:
        for _ in chain(self.output.add(replies[0]), self.end(replies[0])):
            pass
        return self.so_far()

    def so_far(self) -> Json:
        return self._head | {"output": self.output.items()}

    def end(self, reply: Reply) -> Iterator[Json]:
        """The response is stored before its last event, since the client may refer to it at once."""
        yield from self.output.end(cut=(cut := reply.finish_reason == "length"))
        self._head["usage"] = _usage(reply)
        if cut:
            self._head |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        else:
            self._head |= {"status": "completed", "completed_at": int(time.time())}
        if self._keeper is not None:
            items = self.output.items(logprobs=False)
            self._keeper.save(self._head, items, self._history + [entry(item, "output") for item in items])

    def fail(self, failure: Failure) -> None:
        code = "invalid_prompt" if failure.status < 500 else "server_error"
        self._head |= {"status": "failed", "error": {"code": code, "message": failure.message}}
        self.output.break_off()


class _Events:
    def __init__(self, response: _Response) -> None:
        self._response = response
        self._numbers = count()

    def opening(self) -> Iterator[Sse]:
        return map(self._state, ("created", "in_progress"))

    def events(self, job: int, event: Piece | Reply) -> Iterable[Sse]:
        return map(self._numbered, self._response.output.add(event)) if isinstance(event, Piece) else ()

    def keep_alive(self) -> Sse:
        """Codex gives up after five minutes without an event, which a prefill can take. A comment is none."""
        return self._state("in_progress")

    def closing(self, outcome: Sequence[Reply] | Failure) -> Iterator[Sse]:
        if isinstance(outcome, Failure):
            self._response.fail(outcome)
        else:
            yield from map(self._numbered, self._response.end(outcome[0]))
        yield self._state()

    def _state(self, name: str | None = None) -> Sse:
        response = self._response.so_far()
        return self._numbered({"type": f"response.{name or response['status']}", "response": response})

    def _numbered(self, event: Json) -> Sse:
        return Sse(event | {"sequence_number": next(self._numbers)}, event["type"])


def _usage(reply: Reply) -> Json:
    stats = reply.stats
    prompt, cached = stats.prompt_tokens, stats.cached_tokens
    return {
        "input_tokens": prompt,
        "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": prompt - cached},
        "output_tokens": stats.new_tokens,
        "output_tokens_details": {"reasoning_tokens": stats.reasoning_tokens},
        "total_tokens": prompt + stats.new_tokens,
    }


def _prepare(service: Service, body: Body, check: Callable[[], None]) -> Call:
    frontend, responses = service.frontend, OwnResponses(service.store, body)
    asked = read_request(body, service.defaults, responses)
    messages, streams = asked.messages, optional(body, "stream", bool)
    if asked.echo["truncation"] == "auto":
        # A batch's reply must not depend on the machine's memory.
        judge = frontend if service.shared else frontend.with_whole_context()
        messages = truncated(judge, messages, asked.settings, check)
    [job] = frontend.prepare(messages, asked.settings, salt=service.salt(across_sessions(body)))
    report_built_in_tools(asked.tools.left_out)
    response = _Response(service, job, asked, responses if asked.echo["store"] and service.store else None)
    return Call([job], _Events(response) if streams else None, response.whole)


ROUTE = Route(OPENAI, _prepare)
