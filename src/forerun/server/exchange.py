"""One POST, from its body to its last byte."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from forerun.frontend.frontend import Frontend
from forerun.protocols.bodies import MAX_BODY_BYTES, Json, parse_json
from forerun.protocols.call import Call
from forerun.protocols.errors import HttpError, error_response
from forerun.protocols.routes import count_choices, prepare_call
from forerun.server.flight import CLIENT_LEFT, Flight
from forerun.server.metrics import Metrics

KEEP_ALIVE_SECONDS = 5.0
BODY_SECONDS = 60.0
_STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}


def json_response(status: int, content: Json) -> Response:
    """In ASCII, since a message may quote a lone surrogate."""
    return Response(json.dumps(content), status, _ERROR_HEADERS.get(status), "application/json")


class Exchanges:
    """Answers both routes. `capacity` counts the choices that run or wait."""

    def __init__(
        self, frontend: Frontend, defaults: Mapping[str, object], capacity: int, metrics: Metrics
    ) -> None:
        self._frontend, self._defaults, self._metrics = frontend, defaults, metrics
        self._capacity, self._held = capacity, 0

    async def answer(self, route: str, scope: Scope, receive: Receive, send: Send) -> None:
        arrived = time.monotonic()
        with ExitStack() as stack:
            try:
                stack.enter_context(self._holding(1))
                body = await asyncio.to_thread(parse_json, await _body(Request(scope, receive)))
                if (count := await asyncio.to_thread(count_choices, route, body)) > self._capacity:
                    raise HttpError(400, f"The server holds {self._capacity} sequences; ask for fewer.")
                stack.enter_context(self._holding(count - 1))
                call = await asyncio.to_thread(
                    prepare_call, self._frontend, route, body, self._defaults, shared=True
                )
                del body  # up to 16 MiB, which would wait in the queue
                flight = Flight(call, self._metrics, arrived)
                stack.callback(flight.cancel)
                stack.callback(asyncio.create_task(_watch(receive, flight)).cancel)
                self._frontend.runner.submit(request for request, _ in call.jobs)
                if call.stream is not None:
                    events = self._events(call, flight, arrived)
                    response = StreamingResponse(events, 200, _STREAM_HEADERS, "text/event-stream")
                    await response.stream_response(send)
                    return
                while not flight.ended:
                    await flight.news()
                status, content = 200, await asyncio.to_thread(call.response, flight.replies)
            except Exception as error:
                status, content = error_response(error)
        self._count(status, arrived)
        await json_response(status, content)(scope, receive, send)

    async def _events(self, call: Call, flight: Flight, arrived: float) -> AsyncIterator[str]:
        status = 200
        try:
            yield _data(call.first_chunks())
            while not flight.ended:
                text = ""
                with suppress(TimeoutError):
                    async with asyncio.timeout(KEEP_ALIVE_SECONDS):
                        while not text and not flight.ended:
                            text = _data(
                                chunk for news in await flight.news() for chunk in call.chunks(*news)
                            )
                yield text or ": keep-alive\n\n"
            last = call.last_chunks(flight.replies)
        except Exception as error:
            status, content = error_response(error)
            last = [content]
        self._count(status, arrived)
        yield _data(last) + "data: [DONE]\n\n"

    def _count(self, status: int, arrived: float) -> None:
        self._metrics.requests.labels(status).inc()
        if status == 200:
            self._metrics.request_seconds.observe(time.monotonic() - arrived)

    @contextmanager
    def _holding(self, count: int) -> Iterator[None]:
        if self._held + count > self._capacity:
            raise HttpError(503, "The server's queue is full; try again shortly.", "queue_full")
        self._held += count
        try:
            yield
        finally:
            self._held -= count


def _data(chunks: Iterable[Json]) -> str:
    return "".join(f"data: {json.dumps(chunk, separators=(',', ':'))}\n\n" for chunk in chunks)


async def _body(request: Request) -> bytes:
    too_large = HttpError(413, f"The body is larger than {MAX_BODY_BYTES >> 20} MiB; send less.")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    # Any web page may post a form without asking first. It may not post JSON.
    if "origin" in request.headers and not request.headers.get("content-type", "").startswith(
        "application/json"
    ):
        raise HttpError(415, "A web page must send Content-Type: application/json.")
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for part in request.stream():
                body += part
                if len(body) > MAX_BODY_BYTES:
                    raise too_large
    except TimeoutError as error:
        raise HttpError(408, f"The body took over {BODY_SECONDS:.0f} seconds; send it again.") from error
    except ClientDisconnect as error:
        raise HttpError(CLIENT_LEFT, "The client left.") from error
    return bytes(body)


async def _watch(receive: Receive, flight: Flight) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    flight.cancel()
