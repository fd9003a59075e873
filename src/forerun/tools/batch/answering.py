"""Lines in, records out and in order, through the one loop."""

from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from forerun.errors import ContextError, ForerunError
from forerun.frontend.frontend import Frontend
from forerun.frontend.handle import Handle, wait_for_any
from forerun.frontend.job import Job
from forerun.frontend.reply import Reply
from forerun.protocols.call import MAX_LOGPROBS, Call
from forerun.protocols.route import Service
from forerun.protocols.routes import prepare_call
from forerun.text.chat.prompt import filled_document
from forerun.tools.batch.asking import Defaults, Posted, Prompted, read_line
from forerun.tools.batch.lines import Line, read_object
from forerun.tools.batch.records import Record, error_record, reply_record, response_record

# Of finished records that wait behind a slow line.
_HELD_BYTES = 64 * 2**20


@dataclass(frozen=True)
class _InFlight:
    """A line whose jobs have been submitted."""

    index: int
    jobs: int
    succeed: Callable[[list[Reply]], Record]
    fail: Callable[[BaseException], Record]


@dataclass(frozen=True)
class Answered:
    records: list[Record]
    context: int  # of the model that made them
    node: str = ""  # on Ray, where that ran


def require_context(frontend: Frontend, least: int | None) -> None:
    if least is not None and frontend.context_length < min(least, frontend.whole_context_length):
        raise ForerunError(
            f"--cache-gb lowers the context to {frontend.context_length} tokens, and this job was begun with "
            f"{least}; raise it, or leave it out."
        )


def answer(frontend: Frontend, lines: Iterable[Line], defaults: Defaults) -> Generator[Answered]:
    """Yields whatever is next in order, as soon as it is ready. Closing it cancels the rest."""
    remaining = enumerate(lines)
    in_flight: dict[Handle, _InFlight] = {}
    held: dict[int, Record] = {}
    held_bytes = given = 0
    try:
        while True:
            submitted = sum(each.jobs - len(handle.replies) for handle, each in in_flight.items())
            # Twice what runs, so that a place in the loop is taken again without waiting for this thread.
            room = submitted < 2 * frontend.engine.traits.max_running
            if room and held_bytes < _HELD_BYTES and (found := next(remaining, None)):
                index, line = found
                record = _submit(frontend, index, line, defaults, in_flight)
            elif in_flight:
                handle = wait_for_any(in_flight)
                index = in_flight[handle].index
                if record := _take(handle, in_flight[handle]):
                    del in_flight[handle]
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
        for handle in in_flight:
            handle.cancel()


def _submit(
    frontend: Frontend, index: int, line: Line, defaults: Defaults, in_flight: dict[Handle, _InFlight]
) -> Record | None:
    """The line's record if it has one at once. Otherwise it enters `in_flight`."""
    row: dict[str, Any] = {}
    lowered = frontend.context_length < frontend.whole_context_length

    def with_whole_context() -> Sequence[Job]:
        return _prepare(frontend.with_whole_context(), asked, defaults)[1]

    def succeed(replies: list[Reply]) -> Record:
        full = [
            place
            for place, (job, reply) in enumerate(zip(jobs, replies, strict=True))
            if reply.finish_reason == "length"
            and len(job.input.prompt) + job.max_tokens >= frontend.context_length
        ]
        if lowered and full:
            # The line's own limit may end just where the context does.
            whole = with_whole_context()
            if any(whole[place].max_tokens > jobs[place].max_tokens for place in full):
                raise _short_of_memory(frontend, "the reply")
        if call is None:
            return reply_record(line, row, replies[0], is_json=jobs[0].options.schema is not None)
        return response_record(line, row, 200, call.response(replies))

    try:
        row = read_object(line)
        asked = read_line(line, row, defaults)
        try:
            call, jobs = _prepare(frontend, asked, defaults)
        except ContextError as error:
            if lowered and with_whole_context():
                raise _short_of_memory(frontend, "this prompt") from error
            raise
        if not jobs:
            return succeed([])
    except Exception as error:  # Whatever one line sets off must not end a night's work.
        return error_record(line, row, error)
    handle = Handle() if call is None else Handle(max_logprobs=MAX_LOGPROBS)
    in_flight[handle] = _InFlight(index, len(jobs), succeed, partial(error_record, line, row))
    frontend.submit(jobs, handle)
    return None


def _take(handle: Handle, line: _InFlight) -> Record | None:
    """The line's record, once its last job has ended or one has failed."""
    try:
        handle.take()
        return line.succeed(handle.replies) if handle.ended else None
    except Exception as error:
        return line.fail(error)


def _prepare(
    frontend: Frontend, asked: Prompted | Posted, defaults: Defaults
) -> tuple[Call | None, Sequence[Job]]:
    if isinstance(asked, Prompted):
        if asked.has_system and frontend.tokenizer.chat_template is None:
            raise ForerunError('The model has no chat template for "system"; put that text in the prompt.')
        prompt, tokenizer = asked.prompt, frontend.tokenizer
        is_raw = isinstance(prompt, str) and (asked.settings.get("raw") or tokenizer.chat_template is None)
        if asked.parts and is_raw:
            prompt = filled_document(tokenizer, asked.parts, frontend.context_length)
        return None, frontend.prepare(prompt, asked.settings)
    call = prepare_call(Service(frontend, defaults.settings), asked.url, asked.body)
    return call, call.jobs


def _short_of_memory(frontend: Frontend, subject: str) -> ContextError:
    held, whole = frontend.context_length, frontend.whole_context_length
    return ContextError(
        f"The KV caches' memory holds {held} of the context's {whole} tokens, too few for {subject}; "
        "raise --cache-gb, free some memory or ask for fewer tokens, and run the command again."
    )
