"""Lines in, records out and in order, through the one loop."""

import queue
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeAlias

from forerun.decoding.request import Request
from forerun.decoding.scheduler import MAX_RUNNING
from forerun.errors import ContextError, ForerunError
from forerun.frontend.frontend import Frontend
from forerun.frontend.reply import Piece, Reply
from forerun.frontend.stream import Event
from forerun.protocols.call import Call, Job
from forerun.protocols.routes import prepare_call
from forerun.tools.batch.asking import Defaults, Posted, Prompted, read_request
from forerun.tools.batch.lines import Line, read_object
from forerun.tools.batch.records import Record, error_record, reply_record, response_record

# Twice what runs, so that a place in the loop is taken again without waiting for this thread.
_SUBMITTED = 2 * MAX_RUNNING
# Of finished records that wait behind a slow line.
_HELD_BYTES = 64 * 2**20

_Outcome: TypeAlias = Reply | BaseException


@dataclass(eq=False)
class _Open:
    """A line whose requests are in the loop."""

    requests: Sequence[Request]
    succeed: Callable[[list[Reply]], Record]
    fail: Callable[[BaseException], Record]
    replies: dict[int, Reply] = field(default_factory=dict)

    def take(self, job: int, outcome: _Outcome) -> Record | None:
        if isinstance(outcome, BaseException):
            self.cancel()
            return self.fail(outcome)
        self.replies[job] = outcome
        if len(self.replies) < len(self.requests):
            return None
        try:
            return self.succeed([reply for _, reply in sorted(self.replies.items())])
        except Exception as error:
            return self.fail(error)

    def cancel(self) -> None:
        for request in self.requests:
            request.cancelled = True


@dataclass(frozen=True)
class Answered:
    records: list[Record]
    context: int  # of the model that made them


def require_context(frontend: Frontend, least: int | None) -> None:
    if least is not None and frontend.context_length < min(least, frontend.engine.context_length):
        raise ForerunError(
            f"--cache-gb lowers the context to {frontend.context_length} tokens, and this job was begun with "
            f"{least}; raise it, or leave it out."
        )


def answer(frontend: Frontend, lines: Iterable[Line], defaults: Defaults) -> Generator[Answered]:
    """Yields whatever is next in order, as soon as it is ready. Closing it cancels the rest."""
    ended: queue.SimpleQueue[tuple[int, int, _Outcome]] = queue.SimpleQueue()
    unread = enumerate(lines)
    running: dict[int, _Open] = {}
    held: dict[int, Record] = {}
    submitted = held_bytes = given = 0

    def hear(index: int, job: int, event: Event) -> None:
        if not isinstance(event, Piece):
            ended.put((index, job, event))

    try:
        while True:
            record: Record | None = None
            if submitted < _SUBMITTED and held_bytes < _HELD_BYTES and (found := next(unread, None)):
                index, line = found
                started = _start(frontend, line, defaults, partial(hear, index))
                if isinstance(started, Record):
                    record = started
                else:
                    running[index] = started
                    submitted += len(started.requests)
                    frontend.runner.submit(started.requests)
            elif submitted:
                index, job, outcome = ended.get()
                submitted -= 1
                if index in running and (record := running[index].take(job, outcome)):
                    del running[index]
            else:
                return
            if record is not None:
                held[index] = record
                held_bytes += len(record.data)
            ready = []
            while given in held:
                ready.append(held.pop(given))
                held_bytes -= len(ready[-1].data)
                given += 1
            if ready:
                yield Answered(ready, frontend.context_length)
    finally:
        for each in running.values():
            each.cancel()


def _start(
    frontend: Frontend, line: Line, defaults: Defaults, hear: Callable[[int, Event], None]
) -> _Open | Record:
    row: dict[str, Any] = {}
    lowered = frontend.context_length < frontend.engine.context_length

    def with_whole_context() -> Sequence[Job]:
        return _prepare(
            Frontend(replace(frontend.pair, context_length=frontend.engine.context_length)), asked, defaults
        )[1]

    try:
        row = read_object(line)
        asked = read_request(row, defaults)
        try:
            call, jobs = _prepare(frontend, asked, defaults)
        except ContextError as error:
            if lowered and with_whole_context():
                raise _short_of_memory(frontend, "this prompt") from error
            raise
    except Exception as error:  # Whatever one line sets off must not end a night's work.
        return error_record(line, row, error)
    requests = [request for request, _ in jobs]

    def succeed(replies: list[Reply]) -> Record:
        full = [
            job
            for job, (request, reply) in enumerate(zip(requests, replies, strict=True))
            if reply.finish_reason == "length"
            and len(request.prompt) + request.max_tokens >= frontend.context_length
        ]
        if lowered and full:
            # The line's own limit may end just where the context does.
            whole = with_whole_context()
            if any(whole[job][0].max_tokens > requests[job].max_tokens for job in full):
                raise _short_of_memory(frontend, "the reply")
        if call is None:
            return reply_record(line, row, replies[0])
        return response_record(line, row, 200, call.response(replies))

    if not jobs:
        return succeed([])
    for job, (_, builder) in enumerate(jobs):
        builder.send = partial(hear, job)
    return _Open(requests, succeed, partial(error_record, line, row))


def _prepare(
    frontend: Frontend, asked: Prompted | Posted, defaults: Defaults
) -> tuple[Call | None, Sequence[Job]]:
    if isinstance(asked, Prompted):
        if asked.has_system and frontend.tokenizer.chat_template is None:
            raise ForerunError('The model has no chat template for "system"; put that text in the prompt.')
        return None, [frontend.prepare(asked.prompt, asked.settings)]
    call = prepare_call(frontend, asked.url, asked.body, defaults.settings)
    return call, call.jobs


def _short_of_memory(frontend: Frontend, subject: str) -> ContextError:
    held, whole = frontend.context_length, frontend.engine.context_length
    return ContextError(
        f"The caches' memory holds {held} of the context's {whole} "
        f"tokens, too few for {subject}; raise --cache-gb, free some memory or ask for fewer tokens, "
        "and run the command again."
    )
