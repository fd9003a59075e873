"""The routes."""

import secrets
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata

from fastapi import APIRouter, Depends, FastAPI, Request
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from forerun.frontend.frontend import Frontend
from forerun.protocols.bodies import Json
from forerun.protocols.errors import HttpError
from forerun.protocols.responses.stored import answer_by_id
from forerun.protocols.route import Api, Service
from forerun.protocols.routes import ROUTES, api_of
from forerun.protocols.store import Store
from forerun.server import page
from forerun.server.cutoff import Cutoff
from forerun.server.exchange import Exchanges
from forerun.server.hosts import LocalOnly
from forerun.server.metrics import Metrics
from forerun.server.request_log import Logged
from forerun.server.transport import refusal


@dataclass(frozen=True)
class Access:
    api_key: str | None
    cors_origins: Sequence[str]
    max_queue: int
    local_name: str | None = None  # if set, a request's Host must be this or a loopback one


@dataclass
class _Answer(Response):
    """It reads the request itself, since it must go on listening for a disconnect."""

    exchanges: Exchanges
    route: str
    background = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.exchanges.answer(self.route, scope, receive, send)


def create_app(
    frontend: Frontend, defaults: Mapping[str, object], access: Access, cutoff: Cutoff | None = None
) -> FastAPI:
    _ = frontend.fingerprint  # now, so that no request waits for it
    metrics = Metrics(frontend)
    service = Service(frontend, defaults, shared=True, store=Store())
    exchanges = Exchanges(service, access.max_queue, metrics, cutoff or Cutoff())
    app = FastAPI(openapi_url=None)
    app.include_router(_guarded(service, exchanges, metrics, access.api_key))
    if access.cors_origins:
        app.add_middleware(
            CORSMiddleware, allow_origins=access.cors_origins, allow_methods=["*"], allow_headers=["*"]
        )
    if access.local_name is not None:
        app.add_middleware(LocalOnly, name=access.local_name)
    app.add_middleware(Logged)  # last, so that it is the outermost

    app.get("/")(page.html)
    app.mount("/playground", page.Files())

    @app.head("/health")
    @app.get("/health")
    async def health() -> Json:
        return {"status": "ok"}

    release = {"version": metadata.version("forerun")}

    @app.get("/version")
    async def version() -> Json:
        return release

    @app.get("/metrics")
    async def report() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @app.exception_handler(HttpError)
    @app.exception_handler(HTTPException)
    async def refuse(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            asked = f"{request.method} {request.scope['path']!r:.80}"
            way_out = f"POST to one of {', '.join(ROUTES)}"
            error = HttpError(error.status_code, f"{error.detail}: {asked}; {way_out}.")
        return refusal(error, request.scope)

    return app


def _api(request: Request) -> Api:
    return api_of(request.scope["path"], request.headers)


def _guarded(service: Service, exchanges: Exchanges, metrics: Metrics, api_key: str | None) -> APIRouter:
    frontend = service.frontend

    async def authorize(request: Request) -> None:
        api = _api(request)
        given = [key.encode("latin-1") for key in api.keys(request.headers)]
        if api_key is not None and not any(secrets.compare_digest(key, api_key.encode()) for key in given):
            message = f"The API key is missing or wrong; send it {api.key_hint}."
            raise HttpError(401, message, "invalid_api_key")

    router = APIRouter(dependencies=[Depends(authorize)])
    loaded = int(time.time())

    async def answer(request: Request) -> Response:
        return _Answer(exchanges, request.scope["route"].path)

    for url in ROUTES:
        router.post(url)(answer)

    @router.get("/v1/responses/{name}")
    @router.delete("/v1/responses/{name}")
    def stored_response(name: str, request: Request) -> Response:
        answer = answer_by_id(service.store, request.method, name, request.query_params)
        return Response(answer, media_type="application/json")

    @router.get("/v1/models")
    async def models(request: Request) -> Json:
        api = _api(request)
        return api.listing(api.model(frontend, loaded))

    @router.get("/v1/models/{name:path}")
    async def any_model(request: Request, name: str) -> Json:
        return _api(request).model(frontend, loaded)

    @router.get("/playground/status", include_in_schema=False)  # It changes with the page.
    async def status() -> Response:
        return JSONResponse(page.status(service, metrics), headers={"Cache-Control": "no-store"})

    return router
