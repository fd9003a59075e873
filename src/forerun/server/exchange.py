"""One POST, from its body to its last byte."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import chain

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from forerun.frontend.handle import Handle, News
from forerun.frontend.reply import Reply
from forerun.protocols.bodies import parse_json
from forerun.protocols.call import MAX_LOGPROBS, Call, Stream
from forerun.protocols.errors import Failure, HttpError, failure_of
from forerun.protocols.route import Service
from forerun.protocols.routes import count_choices, prepare_call
from forerun.server import transport
from forerun.server.cutoff import Cutoff
from forerun.server.metrics import Metrics
from forerun.server.request_log import Entry

KEEP_ALIVE_SECONDS = 5.0
_CLIENT_LEFT = 499
_SMALL_BODY = 2**14  # bytes


class Exchanges:
    """Answers every route. `capacity` counts the choices that run or wait."""

    def __init__(self, service: Service, capacity: int, metrics: Metrics, cutoff: Cutoff) -> None:
        self._service, self._metrics, self._cutoff = service, metrics, cutoff
        self._capacity, self._held = capacity, 0
        # Preparing costs time and memory in proportion to the body. So a small body gets a thread at once,
        # and a larger one waits only for bodies of about its own size.
        self._pools: dict[int, ThreadPoolExecutor] = defaultdict(partial(ThreadPoolExecutor, 2))
        self._pools[0] = ThreadPoolExecutor(capacity)

    async def answer(self, route: str, scope: Scope, receive: Receive, send: Send) -> None:
        entry = Entry.of(scope)
        try:
            with self._holding(1), ExitStack() as stack:
                async with self._cutoff.interrupting():
                    body = await transport.read_body(Request(scope, receive))
                async with transport.while_connected(receive):
                    async with self._cutoff.interrupting():
                        call, handle = await self._submit(route, body, stack)
                    entry.jobs = call.jobs
                    del body  # up to 16 MiB, which would wait in the queue
                    if call.stream is None:
                        status = await self._respond(call, handle, entry, send)
                    else:
                        status = await self._stream(call.stream, handle, entry, send)
                await transport.finish(send)
        except ClientDisconnect:
            status = _CLIENT_LEFT
        except Exception as error:
            response = transport.refusal(error, scope)
            status = response.status_code
            await response(scope, receive, send)
        entry.status = status
        self._metrics.requests.labels(status).inc()
        if status == 200:
            self._metrics.request_seconds.observe(entry.seconds)

    async def _submit(self, route: str, data: bytes, stack: ExitStack) -> tuple[Call, Handle]:
        """The `stack` holds the call's share of the queue, and cancels the call in the end."""
        pool = self._pools[((len(data) // _SMALL_BODY).bit_length() + 1) // 2]
        in_thread = partial(asyncio.get_running_loop().run_in_executor, pool)
        body, count = await in_thread(_parse, route, data)
        if count > self._capacity:
            raise HttpError(400, f"The server holds {self._capacity} sequences; ask for fewer.")
        # One call counts for at most half of the queue, so that it cannot shut the others out.
        stack.enter_context(self._holding(max(0, min(count, self._capacity // 2) - 1)))
        handle = stack.enter_context(Handle(max_logprobs=MAX_LOGPROBS))
        self._metrics.in_flight.add(handle)
        self._metrics.submitted += 1
        stack.callback(self._metrics.in_flight.remove, handle)

        def prepare() -> Call:
            call = prepare_call(self._service, route, body, handle.require_wanted)
            handle.streaming = call.stream is not None
            self._service.frontend.submit(call.jobs, handle)
            return call

        return await in_thread(prepare), handle

    async def _respond(self, call: Call, handle: Handle, entry: Entry, send: Send) -> int:
        while not handle.ended:
            await self._news(handle, entry)
        await transport.send_json(send, call.response(handle.replies))
        return 200

    async def _stream(self, stream: Stream, handle: Handle, entry: Entry, send: Send) -> int:
        """`send` waits while the client reads too slowly. The handle then fills, and pauses the requests."""
        await transport.start_events(send)
        outcome: Sequence[Reply] | Failure
        try:
            await transport.write(send, transport.encoded(stream.opening()))
            while not handle.ended:
                await transport.write(send, await self._next_events(stream, handle, entry))
            outcome = handle.replies
        except ClientDisconnect:
            raise
        except Exception as error:
            outcome = failure_of(error)
            entry.code = outcome.code
        await transport.write(send, transport.encoded(stream.closing(outcome)))
        return outcome.status if isinstance(outcome, Failure) else 200

    async def _next_events(self, stream: Stream, handle: Handle, entry: Entry) -> Iterable[bytes]:
        with suppress(TimeoutError):
            async with asyncio.timeout(KEEP_ALIVE_SECONDS):
                while not handle.ended:
                    news = await self._news(handle, entry)
                    blocks = transport.encoded(event for each in news for event in stream.events(*each))
                    if first := next(blocks, None):
                        return chain([first], blocks)
        return [] if handle.ended else transport.encoded([stream.keep_alive()])

    async def _news(self, handle: Handle, entry: Entry) -> News:
        async with self._cutoff.interrupting():
            news = await handle.wait_async()
        entry.count(news)
        for _, event in news:
            if isinstance(event, Reply):
                self._metrics.count(event.stats, entry.seconds)
        return news

    @contextmanager
    def _holding(self, count: int) -> Iterator[None]:
        if self._held + count > self._capacity:
            raise HttpError(503, "The server's queue is full; try again shortly.", "queue_full")
        self._held += count
        try:
            yield
        finally:
            self._held -= count


def _parse(route: str, data: bytes) -> tuple[object, int]:
    body = parse_json(data)
    return body, count_choices(route, body)
